"""Runs under torchrun. Starting ranks is slow, so one launch runs every scenario.

Each rank writes what went wrong in each scenario, or null, to `rank<N>.json` in the folder given.
"""

import json
import os
import sys
import traceback
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from support.models import INVARIANT, padded, pinned, sequences, tiny, with_lora
from support.training import grpo_trainer, logged
from torch import distributed
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import attnpin
from attnpin.parity.digests import weights_of
from attnpin.rl import scoring

FOLDER = Path(sys.argv[1])
RANK = int(os.environ["RANK"])
# The ranks get different numbers of chunks, and stop sampling at different steps.
PROMPTS = [sequences(9, 3, 6), sequences(4, 5)]
NEW_TOKENS = [6, 2]


def build(lora, family="gemma2", dtype=torch.float32):
    model = pinned(family, dtype, tie_word_embeddings=False)
    if lora:
        model = with_lora(model, target_modules=["q_proj", "down_proj", "lm_head"])
    return model.train()


def sharded(model, head=None, checkpointed=False, **options):
    inner = getattr(model, "get_base_model", lambda: model)()
    if checkpointed:
        inner.activation_checkpointing_enable()
    for layer in inner.model.layers:
        fully_shard(layer, **options)
    if head == "alone":
        fully_shard(inner.lm_head, **options)
    elif head == "with norm":
        fully_shard([inner.model.norm, inner.lm_head], **options)
    return fully_shard(model, **options)


def sample(model, rank=RANK):
    prompts = padded(PROMPTS[rank], "left")
    seeds = range(len(PROMPTS[rank]))
    return attnpin.rollout(model, **prompts, max_new_tokens=NEW_TOKENS[rank], seeds=seeds)


def scored(model, drawn):
    return attnpin.score(model, drawn.input_ids, drawn.attention_mask) * drawn.completion_mask


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def trains_as_one_process_does(wrap, lora):
    alone, model = build(lora), wrap(build(lora))
    attnpin.check_ranks(model, weights=True)
    pairs = list(zip(alone.parameters(), model.parameters(), strict=True))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    earlier = None
    for step in range(2):
        drawn, expected = sample(model), [sample(alone, rank) for rank in range(2)]
        assert all(map(torch.equal, drawn, expected[RANK]))
        assert earlier is None or not torch.equal(drawn.logprobs, earlier)
        earlier, values = drawn.logprobs, scored(model, drawn)
        assert torch.equal(values, drawn.logprobs)
        if step:  # two passes before one backward, as preference losses make
            values = (values + scored(model, drawn)) / 2
        values.sum().backward()
        (sum(scored(alone, each).sum() for each in expected) / 2).backward()
        optimizer.step()
        for single, shared in pairs:
            if single.requires_grad:
                torch.testing.assert_close(whole(shared.grad), single.grad, rtol=1e-4, atol=1e-4)
                single.data.copy_(whole(shared.detach()))
            single.grad = shared.grad = None


def fsdp_mixed_precision():
    """A float32 trainer that computes in bfloat16 matches a bfloat16 sampler, by lock file too."""
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    model, sampler = sharded(build(False), mp_policy=policy), build(False)
    for parameter in sampler.parameters():
        parameter.data = parameter.data.bfloat16()
    drawn = sample(sampler)
    assert torch.equal(scored(model, drawn), drawn.logprobs)
    attnpin.write_lock(model, FOLDER / "fsdp.lock")
    attnpin.pin(sampler, lock=FOLDER / "fsdp.lock")
    assert weights_of(model) == weights_of(sampler)
    assert all(hasattr(parameter, "full_tensor") for parameter in model.parameters())


def ddp_lock_from_one_rank():
    model = DistributedDataParallel(build(True))
    if RANK == 0:
        attnpin.write_lock(model, FOLDER / "ddp.lock")
    distributed.barrier()
    attnpin.pin(attnpin.unpin(build(True)), lock=FOLDER / "ddp.lock")


def tensor_parallel():
    if RANK == 0:
        tiny(vocab_size=102).save_pretrained(FOLDER / "model")
    distributed.barrier()
    model = transformers.AutoModelForCausalLM.from_pretrained(
        FOLDER / "model", distributed_config=transformers.distributed.DistributedConfig(tp_size=2)
    )
    with pytest.raises(attnpin.InvarianceError, match="tensor or expert parallelism"):
        attnpin.pin(model, INVARIANT)
    attnpin.check_ranks(attnpin.pin(model, "native"))
    alone = tiny(vocab_size=102)
    with attnpin.record() as calls:
        drawn = sample(model, 0)
        values = scored(model, drawn)
    assert {call.backend for call in calls} == {"native"}
    expected = scored(alone, drawn)
    torch.testing.assert_close((values, drawn.logprobs), (expected, expected))
    values.sum().backward()
    expected.sum().backward()
    for shared, single in zip(model.parameters(), alone.parameters(), strict=True):
        torch.testing.assert_close(whole(shared.grad), single.grad, rtol=1e-4, atol=1e-4)


class Own(torch.nn.Module):
    def __init__(self, theta):
        super().__init__()
        self.theta, self.rank = theta, RANK
        self.gain = torch.nn.Parameter(torch.ones(()))
        self.register_buffer("table", torch.arange(3))

    def forward(self, x):
        return x * self.gain


def odd_ranks_are_named():
    def fails(model, words, **keywords):
        with pytest.raises(attnpin.InvarianceError, match=words):
            attnpin.check_ranks(model, **keywords)

    with mock.patch.dict(os.environ, ATTNPIN_EXCLUDE="native" * RANK):
        model = attnpin.pin(tiny())
    fails(model, "backend: native on rank 0; sdpa_flash on rank 1")
    fails(pinned(dtype=(torch.float32, torch.bfloat16)[RANK]), "bfloat16 on rank 1")
    fails(tiny() if RANK else pinned(), "rank 1 can't say: This LlamaForCausalLM is not pinned")
    fails(attnpin.Attention(("native", "reference")[RANK]), r'\["reference"\] on rank 1')
    attnpin.check_ranks(attnpin.Attention("native"))
    fails(pinned(rope_theta=1e4 + RANK), "rope_theta: 10000 on rank 0; 10001 on rank 1")
    attnpin.check_ranks(pinned(use_cache=bool(RANK)))
    fails(with_lora(pinned()) if RANK else pinned(), "adapters: null on rank 0; default at scale")
    rounded = pinned()
    rounded.model.rotary_emb.to((torch.float32, torch.bfloat16)[RANK])
    fails(rounded, r"buffers\.model\.rotary_emb\.inv_freq: \w+ on rank 0")
    moved = pinned()
    moved.model.norm.weight.data[-1] += RANK
    attnpin.check_ranks(moved)
    fails(moved, r"tensors\.\n  weights\.model\.norm\.weight: .* rank 1\nLoad", weights=True)
    fails(moved, "weights: false on rank 0; true on rank 1", weights=bool(RANK))
    fails(with_lora(pinned(), lora_alpha=4 + RANK), r"scale 1\.0 in 14 layers on rank 0")
    own = [attnpin.pin(Own(1e4 + RANK), INVARIANT), attnpin.pin(Own(1e4), INVARIANT)]
    fails(own[0], "settings.theta: 10000 on rank 0; 10001 on rank 1")
    attnpin.check_ranks(own[1], weights=True)
    own[1].table[0] += RANK
    fails(own[1], "buffers.table: ")
    shards = sharded(pinned())
    fails(attnpin.unpin(shards) if RANK else shards, "rank 1 can't say", weights=True)
    attnpin.check_ranks(model, distributed.new_group([1]))


def grpo():
    from attnpin.integrations.trl import attach

    trainer = grpo_trainer(tiny(), FOLDER, {"target_modules": "all-linear"}, ddp_backend="gloo")
    attach(trainer).train()
    assert isinstance(trainer.model_wrapped, DistributedDataParallel)
    assert logged(trainer, "attnpin/identical") == [1, 1]
    assert min(logged(trainer, "grad_norm")) > 0


WRAPPERS = {
    "ddp": DistributedDataParallel,
    "ddp, finding unused": partial(DistributedDataParallel, find_unused_parameters=True),
    "fsdp": sharded,
    "fsdp, resharding the root": partial(sharded, reshard_after_forward=True),
    "fsdp, checkpointed": partial(sharded, checkpointed=True),
    "fsdp, head alone": partial(sharded, head="alone"),
    "fsdp, head with norm": partial(sharded, head="with norm"),
}
OTHERS = (fsdp_mixed_precision, ddp_lock_from_one_rank, odd_ranks_are_named, tensor_parallel, grpo)
SCENARIOS = {
    f"{name}{', lora' * lora}": partial(trains_as_one_process_does, wrap, lora)
    for name, wrap in WRAPPERS.items()
    for lora in (False, True)
} | {scenario.__name__: scenario for scenario in OTHERS}


def main():
    scoring.CHUNK_TOKENS = 5
    scoring.warn_once = pytest.fail  # scoring whole would pass every other check
    distributed.init_process_group("gloo", timeout=timedelta(seconds=240))
    results = {}
    for name, scenario in SCENARIOS.items():
        try:
            results[name] = scenario()
        except (Exception, pytest.fail.Exception):
            results[name] = traceback.format_exc()
        (FOLDER / f"rank{RANK}.json").write_text(json.dumps(results))
        distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
