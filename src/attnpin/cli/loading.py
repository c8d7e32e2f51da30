"""Load a model and its prompts for the command line, with errors that a person can act on."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from attnpin.cli.prompts import Prompt


def load_model(name: str, dtype: torch.dtype | str, device: str) -> Any:
    """A causal language model from a hub name or a folder, unpinned, in evaluation mode."""
    from transformers import AutoModelForCausalLM
    from transformers.utils import logging

    logging.disable_progress_bar()
    return load(AutoModelForCausalLM, "model", name, dtype=dtype).to(device).eval()


def load_tokenizer(name: str) -> Any:
    from transformers import AutoTokenizer

    return load(AutoTokenizer, "tokenizer", name)


def built_in_model(dtype: torch.dtype, device: str) -> Any:
    """A small Llama with random weights, which needs no download."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(
        vocab_size=1000,
        hidden_size=192,
        intermediate_size=500,
        num_hidden_layers=2,
        num_attention_heads=6,
        num_key_value_heads=2,
        initializer_range=0.1,
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return AutoModelForCausalLM.from_config(config).to(device, dtype).eval()


def random_prompts(model: Any) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    size = model.config.get_text_config().vocab_size
    return [torch.randint(size, (n,), generator=generator).to(model.device) for n in (5, 17, 4, 11)]


def tokenize(tokenizer: Any, prompts: list[Prompt], model: Any, new_tokens: int) -> list[Tensor]:
    config = model.config.get_text_config()
    longest = getattr(config, "max_position_embeddings", None)
    rows = []
    for number, prompt in enumerate(prompts, 1):
        try:
            ids = _encode(tokenizer, prompt)
        except Exception as error:  # a chat template may raise anything
            raise ValueError(f"The tokenizer can't take prompt {number}: {error}") from error
        if not ids or max(ids) >= config.vocab_size:
            raise ValueError(
                f"The tokenizer turns prompt {number} into {ids[:8]}, which the model, with "
                f"{config.vocab_size} tokens, can't take. Save the model's own tokenizer beside it."
            )
        if longest is not None and len(ids) + new_tokens > longest:
            raise ValueError(
                f"Prompt {number} has {len(ids)} tokens, and with --new-tokens {new_tokens} that "
                f"passes the model's {longest} positions. Shorten one or the other."
            )
        rows.append(torch.tensor(ids, device=model.device))
    return rows


def _encode(tokenizer: Any, prompt: Prompt) -> list[int]:
    if isinstance(prompt, str):
        return tokenizer(prompt)["input_ids"]
    chat = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)
    return tokenizer(chat, add_special_tokens=False)["input_ids"]


def load(loader: Any, what: str, name: str, **options: Any) -> Any:
    path = Path(os.path.expanduser(name))  # pathlib's raises for an unknown user
    if path.is_file() or (not path.exists() and name.startswith((".", "/", "~"))):
        raise OSError(
            f"MODEL is {name!r}, which is not a folder. Give a hub name or a saved model's."
        )
    try:
        return loader.from_pretrained(
            str(path) if path.is_dir() else name, trust_remote_code=False, **options
        )
    except Exception as error:  # the hub, safetensors and tokenizers each have errors of their own
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise OSError(
            f"The {what} {name!r} can't be loaded: {cause}\n"
            "MODEL must be a causal language model's name on the Hugging Face hub, or a folder "
            "written by save_pretrained."
        ) from error
