"""Rows whose every key has a huge bias, on the backends whose backward starts from lse."""

from importlib import import_module

import pytest
import torch
from support.conformance import Subject
from support.oracle import assert_accurate, results

from attnpin.backends.adapting.biases import attend_centred
from attnpin.backends.registry import BACKENDS
from attnpin.dispatch.arguments import checked_call
from attnpin.dispatch.machines import KNOWN_DEVICES

LOWEST = torch.finfo(torch.float32).min
SDPA_FLASH = Subject(BACKENDS["sdpa_flash"])


def inputs(value, dtype=torch.float32):
    """Causality leaves the first three queries only keys with that bias."""
    generator = torch.Generator().manual_seed(0)
    q, k, v = torch.randn(3, 2, 6, 2, 16, generator=generator).to(dtype)
    bias = torch.tensor([value] * 3 + [0.5, value, -1], dtype=dtype).view(1, 1, 1, 6)
    return [x.requires_grad_() for x in (q, k, v)], {"bias": bias, "causal": True}


def exactly(qkv, **keywords):
    """Not by the oracle, whose own `logsumexp` has this fault."""
    return results(Subject(BACKENDS["reference"]), *(x.double() for x in qkv), **keywords)


@pytest.mark.parametrize("value", [LOWEST, -1e30, 1e30, -1e6, -1e4])
@pytest.mark.parametrize("more", [{}, {"return_lse": True}, {"sinks": torch.tensor([0.0, 1.0])}])
def test_the_cpu_kernel_agrees_with_float64(value, more):
    qkv, keywords = inputs(value)
    found, exact = results(SDPA_FLASH, *qkv, **keywords, **more), exactly(qkv, **keywords, **more)
    torch.testing.assert_close(found, exact, check_dtype=False, rtol=1e-5, atol=1e-5)


@pytest.mark.usefixtures("mocks")
@pytest.mark.parametrize("value", [LOWEST, -1e9])
@pytest.mark.parametrize("name", ["sdpa_flash", "sdpa_efficient", "cudnn"])
def test_each_of_six_keys_gets_a_sixth_of_the_gradient(name, value):
    on_gpu = Subject(BACKENDS[name], pretend=KNOWN_DEVICES["h100"])
    dtype = torch.bfloat16 if name == "cudnn" else torch.float32
    (q, k, v), _ = inputs(0.0, dtype)
    bias = torch.full((1, 1, 1, 6), max(value, torch.finfo(dtype).min), dtype=dtype)
    (SDPA_FLASH if name == "sdpa_flash" else on_gpu)(q[:, :1], k, v, bias=bias).sum().backward()
    torch.testing.assert_close(v.grad, torch.full_like(v, 1 / 6))


@pytest.mark.parametrize("value", [LOWEST, -1e4])
def test_a_kernel_that_lays_out_the_keys_itself_is_given_no_huge_row(value):
    def kernel(call, request):
        out, lse = BACKENDS["reference"].run(call, request)
        assert lse[lse.isfinite()].abs().max() < 100
        return out, lse

    def attend(q, k, v, **keywords):
        call = checked_call(q, k, v, **keywords)
        return attend_centred(kernel, call, SDPA_FLASH.request(call))

    qkv, keywords = inputs(value)
    keywords |= {"key_mask": torch.arange(6) != torch.tensor([[3], [0]]), "return_lse": True}
    keywords["sinks"] = torch.tensor([-torch.inf, 1.0])
    found, exact = results(attend, *qkv, **keywords), exactly(qkv, **keywords)
    for name in ("out", "lse", "dv") if value == LOWEST else exact:
        torch.testing.assert_close(
            found[name], exact[name], check_dtype=False, rtol=1e-5, atol=1e-5
        )


@pytest.mark.usefixtures("mocks")
@pytest.mark.parametrize("name", ["sdpa_efficient", "cudnn"])
def test_a_permuted_bias_reaches_a_gpu_kernel_with_contiguous_rows(name, monkeypatch):
    module = import_module(f"attnpin.backends.{name}")
    kernel, strides = module._kernel, []
    monkeypatch.setattr(
        module, "_kernel", lambda call, r: strides.append(call.bias.stride(3)) or kernel(call, r)
    )
    qkv, _ = inputs(0.0, torch.bfloat16)
    bias = torch.linspace(-1, 1, 72).bfloat16().view(1, 6, 6, 2).permute(0, 3, 1, 2)
    assert_accurate(Subject(BACKENDS[name], pretend=KNOWN_DEVICES["h100"]), *qkv, bias=bias)
    assert strides == [1]
