"""Lets Megatron, which names the GPU throughout, run on a CPU. None of this touches arithmetic.

As a program, it runs another under these stand-ins:

    torchrun --nproc-per-node 2 tests/support/without_cuda.py examples/megatron_vllm.py
    torchrun --nproc-per-node 2 tests/support/without_cuda.py -m attnpin.bench.megatron
"""

import contextlib
import functools
import gc
import os
import runpy
import sys
from unittest import mock

import torch
from torch import distributed


def _on_cpu(make):
    def made(*args, **kwargs):
        return make(
            *args, **kwargs | {"device": "cpu"} if kwargs.get("device") == "cuda" else kwargs
        )

    return made


def _type_as_on_cuda(x, *args, stock=torch.Tensor.type, **kwargs):
    """The optimizers tell dtypes by these names."""
    found = stock(x, *args, **kwargs)
    return found.replace("torch.", "torch.cuda.") if isinstance(found, str) else found


class _WithOneDevice:
    """torch, for a module that names the current GPU by its index."""

    def __getattr__(self, name):
        return (lambda *_: torch.device("cpu")) if name == "device" else getattr(torch, name)


def _as_if_moved(x, as_numpy=False, **_):
    return x.numpy() if as_numpy and torch.is_tensor(x) else x


@functools.cache
def _group(world, ranks, make=distributed.new_group):
    return make(list(ranks))


def _shared_group(ranks=None, **_):
    """Each of gloo's groups has threads that poll, and a mesh asks for dozens of the same ranks."""
    return _group(distributed.group.WORLD, tuple(ranks or range(distributed.get_world_size())))


def _destroy_only_the_world(group=None, destroy=distributed.destroy_process_group):
    if group is None:
        destroy()


@contextlib.contextmanager
def stand_ins():
    from megatron.core.models.common.embeddings import rotary_pos_embedding
    from megatron.core.tensor_parallel import random
    from megatron.core.transformer.moe import moe_utils, token_dispatcher

    # `with torch.device(...)` lists the factories once. If it listed ours, transformers wouldn't
    # see that it builds on "meta", and would leave the rotary tables unset.
    with torch.device("meta"):
        torch.empty(0)
    stream = mock.Mock()
    replaced = [
        (torch.cuda, "current_device", lambda: "cpu"),
        (torch.cuda, "synchronize", lambda *_: None),
        (torch.cuda, "is_current_stream_capturing", lambda: False),
        (rotary_pos_embedding, "torch", _WithOneDevice()),
        (torch.cuda, "Stream", type("Stream", (), {"__new__": lambda *_, **__: stream})),
        (torch.cuda, "current_stream", lambda *_, **__: stream),
        (torch.cuda, "stream", contextlib.nullcontext),
        *((torch, name, _on_cpu(getattr(torch, name))) for name in ("zeros", "ones", "tensor")),
        (torch.Tensor, "cuda", lambda x, *_, **__: x),
        (torch.Tensor, "type", _type_as_on_cuda),
        (token_dispatcher, "maybe_move_tensor_to_cpu", _as_if_moved),
        (distributed, "new_group", _shared_group),
        (distributed, "destroy_process_group", _destroy_only_the_world),
        # Nothing here draws from a GPU's generator.
        (random, "_get_cuda_rng_state", lambda *_, **__: None),
        (random, "_set_cuda_rng_state", lambda *_, **__: None),
        (random.CudaRNGStatesTracker, "fork", lambda *_: contextlib.nullcontext()),
    ]
    with contextlib.ExitStack() as stack:
        # Megatron writes TransformerEngine's variables for the whole process.
        stack.enter_context(mock.patch.dict(os.environ))
        for each in replaced:
            stack.enter_context(mock.patch.object(*each))
        # Without TransformerEngine, 0.16's router leaves this name undefined.
        stack.enter_context(mock.patch.object(moe_utils, "te_general_gemm", None, create=True))
        yield


if __name__ == "__main__":
    sys.path.pop(0)  # this folder's modules would hide packages of their names
    is_module = sys.argv[1] == "-m"
    sys.argv = sys.argv[1 + is_module :]
    with stand_ins():
        (runpy.run_module if is_module else runpy.run_path)(sys.argv[0], run_name="__main__")
    # A gloo thread that outlives the interpreter aborts it, so end those of the shared groups.
    _group.cache_clear()
    gc.collect()
