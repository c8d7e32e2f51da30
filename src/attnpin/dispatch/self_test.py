"""A short test of invariance, for backends that don't have it by construction.

A pass is evidence, not proof: it tries one sequence, in the ways that most often change bits.
"""

from functools import cache

import torch

from attnpin.backends.base import Backend
from attnpin.compat.torch import without_dispatch_modes
from attnpin.dispatch.variants import VARIANTS, Variant, sequence
from attnpin.records.call import UNLIMITED, Call
from attnpin.records.request import Request, describe


def self_test(backend: Backend, request: Request, device: torch.device) -> str | None:
    """What changed a token's bits, if anything. Runs once per process for each kernel."""
    kernel = Request(
        *(request.device, request.dtype, request.head_dim, request.value_dim),
        **{name: getattr(request, name) for name in ("window", "softcap", "sinks", "alibi")},
    )
    return _self_test(backend, kernel, device)


@cache
def _self_test(backend: Backend, kernel: Request, device: torch.device) -> str | None:
    # The first call may come from inside a tracer, inference mode or autocast.
    with (
        without_dispatch_modes(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
    ):
        try:
            return _first_difference(backend, kernel, _sequence(kernel, device))
        except Exception as error:  # a kernel that can't run the self-test has not passed it
            return f"{type(error).__name__}: {error}"


def _first_difference(backend: Backend, kernel: Request, alone: Call) -> str | None:
    def request(call: Call) -> Request:
        return describe(call, kernel.device, deterministic=True, invariant=True)

    expected = backend.run(alone, request(alone))[0][0]
    for change, variants in {"running again": lambda call: [Variant(call)], **VARIANTS}.items():
        for call, found, tokens in variants(alone):
            if backend.objections(request(call)):
                continue  # such a call is refused, so its bits don't matter
            if not torch.equal(backend.run(call, request(call))[0][found], expected[tokens]):
                return f"{change} changed a token's bits"
    return None


def _sequence(kernel: Request, device: torch.device) -> Call:
    plain = sequence(kernel.head_dim, kernel.value_dim, device, kernel.dtype)
    by_head = plain.q[0, 0, :, 0].contiguous()
    return plain._replace(
        window=(300 if kernel.window else UNLIMITED, UNLIMITED),
        softcap=30.0 if kernel.softcap else 0.0,
        sinks=by_head if kernel.sinks else None,
        alibi_slopes=by_head.float().abs() / 100 if kernel.alibi else None,
    )
