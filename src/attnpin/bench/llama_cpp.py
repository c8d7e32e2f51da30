"""Greedy sampling beside llama.cpp, which is given the same weights in the same dtype."""

import importlib
import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import attnpin
from attnpin.backends.limits import show
from attnpin.bench.models import pinned_and_stock
from attnpin.bench.timing import seconds
from attnpin.bench.work import OURS, Run, Work

PROMPT_TOKENS, NEW_TOKENS = 16, 48
BATCHES = (1, 8, 32)
# Of the logits' norm. llama.cpp rounds its cache to float16, and bfloat16 rounds elsewhere.
_TOLERANCES = {torch.float32: 0.01, torch.bfloat16: 0.1}


def objection(config: Any) -> str | None:
    """Why this group can't run."""
    if not (find_spec("llama_cpp") and find_spec("gguf")):
        return "it needs: pip install llama-cpp-python gguf"
    if config.model_type != "llama" or config.rope_parameters["rope_type"] != "default":
        return "it takes only Llama models with plain rotary positions"
    return None


def write_gguf(model: Any, path: Path) -> None:
    """With no tokenizer, since the benchmark passes ids."""
    gguf, config = importlib.import_module("gguf"), model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        x = parameter.detach()
        if ".q_proj." in name or ".k_proj." in name:  # llama.cpp rotates neighbours together
            x = x.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        theirs = names.get_name(name, try_suffixes=(".weight", ".bias"))
        if x.dtype == torch.bfloat16 and x.ndim == 2:
            raw = x.contiguous().view(torch.uint8).numpy()
            writer.add_tensor(theirs, raw, raw_dtype=gguf.GGMLQuantizationType.BF16)
        else:
            writer.add_tensor(theirs, x.float().contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class _Context:
    """Each step of all the sequences is one call of `llama_decode`."""

    def __init__(self, api: Any, model: Any, rows: int, flash: bool, unified: bool) -> None:
        settings = api.llama_context_default_params()
        settings.n_seq_max, settings.n_ctx = rows, rows * (PROMPT_TOKENS + NEW_TOKENS)
        settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
        settings.flash_attn_type, settings.kv_unified, settings.no_perf = int(flash), unified, True
        self.api, self.context = api, api.llama_init_from_model(model, settings)
        if not self.context:
            raise RuntimeError(f"llama.cpp could not make a context for {rows} sequences.")
        self.batch = api.llama_batch_init(rows * PROMPT_TOKENS, 0, 1)
        self.vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))

    def sample(self, ids_BP: Tensor, new_tokens: int) -> tuple[Tensor, Tensor]:
        """The new tokens, and the logits that the last were chosen from."""
        self.api.llama_memory_clear(self.api.llama_get_memory(self.context), False)
        logits_BV = self._decode(ids_BP.tolist(), 0)
        tokens = [logits_BV.argmax(1)]
        for step in range(new_tokens - 1):
            logits_BV = self._decode(tokens[-1][:, None].tolist(), ids_BP.shape[1] + step)
            tokens.append(logits_BV.argmax(1))
        return torch.tensor(np.stack(tokens, 1)), torch.tensor(logits_BV)

    def _decode(self, rows: list[list[int]], position: int) -> np.ndarray:
        batch, at = self.batch, 0
        for sequence, row in enumerate(rows):
            for index, token in enumerate(row):
                batch.token[at], batch.pos[at] = token, position + index
                batch.n_seq_id[at], batch.seq_id[at][0] = 1, sequence
                batch.logits[at] = index == len(row) - 1
                at += 1
        batch.n_tokens = at
        if status := self.api.llama_decode(self.context, batch):
            raise RuntimeError(f"llama_decode failed with status {status}.")
        logits = self.api.llama_get_logits(self.context)
        return np.ctypeslib.as_array(logits, (len(rows), self.vocabulary))

    def close(self) -> None:
        self.api.llama_batch_free(self.batch)
        self.api.llama_free(self.context)


@contextmanager
def _loaded(api: Any, model: Any) -> Iterator[Any]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.gguf")
        write_gguf(model, path)
        theirs = api.llama_model_load_from_file(bytes(path), api.llama_model_default_params())
        if not theirs:
            raise RuntimeError("llama.cpp could not load the converted model.")
        try:
            yield theirs
        finally:
            api.llama_model_free(theirs)


@contextmanager
def _fastest_context(api: Any, model: Any, ids_BP: Tensor) -> Iterator[_Context]:
    """With flash attention or without, and with one cache for all the sequences or one each."""
    forms = [(flash, unified) for flash in (False, True) for unified in (False, True)]
    contexts = [_Context(api, model, len(ids_BP), *form) for form in forms]
    try:
        trials = [partial(each.sample, ids_BP[:, :1], 4) for each in contexts]
        times = [[seconds(trial) for trial in trials] for _ in range(2)]
        yield contexts[int(np.min(times, 0).argmin())]
    finally:
        for each in contexts:
            each.close()


@torch.no_grad()
def _check_logits(context: _Context, pinned: Any, ids_BP: Tensor) -> None:
    tokens_BN, theirs_BV = context.sample(ids_BP, 3)
    ids_BS = torch.cat([ids_BP, tokens_BN[:, :-1]], 1)
    ours_BV = pinned(ids_BS, logits_to_keep=1).logits[:, 0].float()
    error = float((theirs_BV - ours_BV).norm() / ours_BV.norm())
    if not error < _TOLERANCES[pinned.dtype]:
        raise RuntimeError(
            f"llama.cpp's logits differ from the model's by {error:.1%}, so it isn't doing the "
            "same work. Leave its group out with --only."
        )


def llama_cpp_work(loaded: Any, dtypes: tuple[torch.dtype, ...]) -> Iterator[Work]:
    api, rng = importlib.import_module("llama_cpp"), torch.Generator().manual_seed(0)
    logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
    api.llama_backend_init()
    for dtype in dtypes:
        pinned = pinned_and_stock(loaded, dtype)[0]
        sample = partial(attnpin.rollout, pinned, max_new_tokens=NEW_TOKENS, do_sample=False)
        with _loaded(api, pinned) as theirs:
            for rows in BATCHES:
                shape = rows, PROMPT_TOKENS
                ids_BP = torch.randint(1, loaded.config.vocab_size, shape, generator=rng)
                with _fastest_context(api, theirs, ids_BP) as context:
                    _check_logits(context, pinned, ids_BP)
                    contenders: dict[str, Run] = {
                        OURS: partial(sample, ids_BP),
                        "llama.cpp": partial(context.sample, ids_BP, NEW_TOKENS),
                    }
                    case = f"{show(dtype)}, batch {rows}"
                    yield Work("rollout", case, contenders, tokens=rows * NEW_TOKENS)
