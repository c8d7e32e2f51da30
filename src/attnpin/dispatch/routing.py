"""Select a backend for a checked call on this machine, remembering the answer, and run it."""

import logging
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from attnpin.backends.base import Backend
from attnpin.backends.registry import BACKENDS
from attnpin.compat.dynamo import constant
from attnpin.dispatch import recording, self_test
from attnpin.dispatch.arguments.operands import autocasting
from attnpin.dispatch.environment import Resolved, warn_once
from attnpin.dispatch.indices import check_indices
from attnpin.dispatch.machines import LocalMachine, device_record, installation
from attnpin.dispatch.selection import Decision, choose, decide, refusal, summary
from attnpin.records.call import Call
from attnpin.records.device import Device
from attnpin.records.errors import BackendError
from attnpin.records.names import AUTO
from attnpin.records.request import Request, request_fields

# Scores in one call, from which running on `reference` is worth a warning.
LARGE = 2**22

logger = logging.getLogger("attnpin")


def run(call: Call, policy: Resolved) -> tuple[Tensor, Tensor | None]:
    q = call.q
    tracing = torch.compiler.is_compiling()
    if tracing:
        backend, request = _select_while_tracing(call, policy)
    else:
        backend, request = _chosen(q.device, _fields(call, policy), policy)
    if not backend.checks_indices and (call.kv_lens is not None or call.cu_seqlens_q is not None):
        call = check_indices(call)
    if backend.name == "reference" and AUTO in policy.backends and _is_large(call, tracing):
        _warn_of_reference(q.device, tuple(request[1:]), tuple(policy))
    if autocasting(q):  # q, k and v are cast already, and nothing else should be
        with torch.autocast(q.device.type, enabled=False):
            result = backend.run(call, request)
    else:
        result = backend.run(call, request)
    if not tracing and recording.OPEN:
        recording.note(_recorded(request, policy, q.device))
    return result


def select(call: Call, policy: Resolved) -> tuple[Backend, Request]:
    return _chosen(call.q.device, _fields(call, policy), policy)


def explain(call: Call, policy: Resolved) -> Decision:
    device = call.q.device
    return _decision(Request(device_record(device), *_fields(call, policy)), policy, device)


def forget() -> None:
    """Drop what is remembered of installed packages and self-tests, for tests that change them."""
    for remembered in (_chosen, _recorded, installation, self_test._self_test):
        remembered.cache_clear()


def _fields(call: Call, policy: Resolved) -> tuple[Any, ...]:
    deterministic = policy.deterministic or torch.are_deterministic_algorithms_enabled()
    return request_fields(call, deterministic, policy.invariant, policy.autotune)


def _decision(request: Request, policy: Resolved, device: torch.device) -> Decision:
    return decide(request, policy, LocalMachine(device))


_recorded = lru_cache(maxsize=1024)(_decision)


@lru_cache(maxsize=1024)
def _chosen(
    device: torch.device, fields: tuple[Any, ...], policy: Resolved
) -> tuple[Backend, Request]:
    request = Request(device_record(device), *fields)
    name = choose(request, policy, LocalMachine(device))
    if name is None:
        raise BackendError(refusal(_decision(request, policy, device), policy))
    logger.info("%s runs: %s", name, summary(request))
    if logger.isEnabledFor(logging.DEBUG):
        logger.debug("%s", _decision(request, policy, device))
    return BACKENDS[name], request


def _select_while_tracing(call: Call, policy: Resolved) -> tuple[Backend, Request]:
    """Dynamo guards on each value read here, so a change in any of them traces again."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar  # slow to import

    device = Device(*_device_fields(call.q.device))
    traced = _fields(call, policy)
    fields: list[Any] = [guard_scalar(x) if isinstance(x, _NUMBERS) else x for x in traced]
    name, error = _choice(call.q.device, tuple(fields), tuple(policy))
    if error:
        raise BackendError(error)
    return BACKENDS[name], Request(device, *fields)


_NUMBERS = (int, torch.SymInt, torch.SymBool)


@constant
def _device_fields(device: torch.device) -> tuple[Any, ...]:
    return tuple(device_record(device))


@constant
def _choice(
    device: torch.device, fields: tuple[Any, ...], policy: tuple[Any, ...]
) -> tuple[str, str]:
    # An error raised here would surface as Dynamo's own, so it travels back as a value.
    try:
        return _chosen(device, fields, Resolved(*policy))[0].name, ""
    except BackendError as error:
        return "", str(error)


def _is_large(call: Call, tracing: bool) -> bool:
    if call.block_table is not None:
        keys = call.block_table.shape[1] * call.k.shape[1]
    elif call.cu_seqlens_k is not None:
        keys = call.k.shape[0] // max(1, call.cu_seqlens_k.shape[0] - 1)
    else:
        keys = call.k.shape[1]
    large = call.q.numel() // call.q.shape[-1] * keys >= LARGE
    if not tracing:
        return large
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(large)  # a guard would compile again for the sake of a warning


@constant
def _warn_of_reference(
    device: torch.device, fields: tuple[Any, ...], policy: tuple[Any, ...]
) -> bool:
    found = _recorded(Request(device_record(device), *fields), Resolved(*policy), device)
    if found.request.device.type != "meta":
        warn_once(
            "attnpin is running a large input on its slow 'reference' backend, since no fused "
            "kernel fits. Pass policy='reference' to accept that without this warning.",
            detail=f"\n{found}",
        )
    return True
