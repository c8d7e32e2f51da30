"""Lock files trust the numerics version, so the kernels' bits may not change without it."""

import hashlib

import torch
from support.bits import raw

import attnpin
from attnpin.kernels import NUMERICS_VERSION
from attnpin.ops.activations import KINDS, activation
from attnpin.ops.norms import layer_norm, rms_norm
from attnpin.ops.products import linear

# After a change of bits, raise NUMERICS_VERSION and add a line. Never edit one.
DIGESTS = {1: "a1cb57947a27dc33e329ca48f86576d0"}


def values(*shape, dtype):
    """From integers, since torch's random floats differ between processors."""
    steps = torch.arange(torch.Size(shape).numel()) * (2654435761 + sum(shape)) % 65521
    return ((steps - 32760) / 16384).view(shape).to(dtype)


def outputs(dtype):
    q, k, v = (values(1, 70, heads, dim, dtype=dtype) for heads, dim in ((4, 24), (2, 24), (2, 9)))
    per_head = values(4, dtype=torch.float32)
    for features in ({}, {"softcap": 5.0, "sinks": per_head, "alibi_slopes": per_head / 8}):
        yield from attnpin.attention(
            q, k, v, scale=0.2, causal=True, return_lse=True, policy="native", **features
        )
    x, weight = values(12, 600, dtype=dtype), values(20, 600, dtype=dtype)
    yield linear(x, weight, weight[:, 0])
    yield rms_norm(x, weight[0], 1e-6)
    yield layer_norm(x, weight[0], weight[1], 1e-5)
    yield attnpin.logprobs(x, torch.arange(12), temperature=0.7)
    yield from (activation(x, kind) for kind in KINDS)


def test_the_bits_are_those_of_this_numerics_version():
    digest = hashlib.sha256()
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        for output in outputs(dtype):
            digest.update(raw(output).numpy().tobytes())
    assert digest.hexdigest()[:32] == DIGESTS[NUMERICS_VERSION]
