"""In the scheduler: which requests may run, and the engine's side of a weight update."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.managers import io_struct as messages
from sglang.srt.runtime_context import get_parallel, get_server_args

from attnpin.compat import sglang as internals
from attnpin.integrations.sglang.clients import NAME
from attnpin.integrations.sglang.refusals import objection_to
from attnpin.records.errors import InvarianceError

Stock = Callable[..., Any]
_STALE = "The engine has cached keys from its earlier weights. Call flush_cache when it is idle."


def admit(stock: Stock, scheduler: Any, request: Any, **more: Any) -> None:
    model = scheduler.tp_worker.model_runner.model
    if model.is_stale and not scheduler.pause_state.paused:
        model.is_stale = not scheduler.flush_cache(empty_cache=False)
    cause = objection_to(request) or model.served.weights.objection()
    if cause is None and model.is_stale and not scheduler.pause_state.paused:
        cause = _STALE
    if cause is None:
        stock(scheduler, request, **more)
    else:
        internals.reject(scheduler, request, cause)


def resume(stock: Stock, scheduler: Any, request: Any) -> None:
    """After an update, paused requests read their tokens again, or end if it failed."""
    model = scheduler.tp_worker.model_runner.model
    is_broken = model.served.weights.objection() is not None
    if model.is_stale or is_broken:
        scheduler.pause_generation(messages.PauseGenerationReqInput(mode="retract"))
        model.is_stale = not scheduler.flush_cache(empty_cache=False)
    if is_broken:
        scheduler.abort_request(messages.AbortReq(abort_all=True))
    stock(scheduler, request)


def answer(stock: Stock, updates: Any, request: Any) -> Any:
    """One step of `update_weights`, on every rank."""
    if request.handler != NAME:
        return stock(updates, request)
    updates.scheduler.wait_for_launched_forward()
    try:
        if "weights" in updates.offload_tags:
            raise ValueError("The engine's weights are released. Resume their memory first.")
        _take_step(updates.tp_worker.model_runner, **request.payload)
        error = None
    except (ValueError, TypeError, InvarianceError) as caught:
        error = str(caught)
    error = next(filter(None, get_parallel().tp_group.all_gather_object(error)), None)
    if error is None:
        updates.record_weight_version_after_update(request.weight_version)
    return messages.PluginWeightUpdateReqOutput(success=error is None, message=error or "")


def release(stock: Stock, updates: Any, request: Any) -> Any:
    answered, settings = stock(updates, request), get_server_args()
    is_lost = settings.enable_memory_saver and not settings.enable_weights_cpu_backup
    if is_lost and "weights" in updates.offload_tags:
        updates.tp_worker.model_runner.model.served.weights.note_discarded()
    return answered


def load_tensors(stock: Stock, *args: Any, **keywords: Any) -> tuple[bool, str]:
    """SGLang's own call. An exception would end the engine."""
    try:
        return stock(*args, **keywords)
    except ValueError as error:
        return False, str(error)


@torch.no_grad()
def _take_step(runner: Any, method: str, given: str) -> None:
    model = runner.model
    served, banned = model.served, model.served.banned_tokens
    if method == "expect":
        served.expect(given)
        model.needs_graphs |= served.model is not model.model or bool(
            banned or served.banned_tokens
        )
        model.model, model.is_stale = served.model, True
    elif method == "load":
        model.is_stale = True
        served.load(given)
    else:
        if model.replays.root is not served.model and not served.weights.awaited:
            model.connect(runner)
        served.prove(given, served.logits)
