"""SGLang's private names, and our patches, which only a process with ATTNPIN_SGLANG=1 applies."""

import pkgutil
from array import array
from collections.abc import Callable
from functools import wraps
from http import HTTPStatus
from typing import Any

_RUNNER = "model_executor.model_runner:ModelRunner"
_PARTS = "model_executor.model_runner_components"
_UPDATES = "managers.scheduler_components.weight_updater:SchedulerWeightUpdaterManager"
# Each purpose, and the functions under `sglang.srt` that are patched for it.
_PATCHED = {
    "dtype": ["configs.model_config._get_and_verify_dtype"],
    "loader": [
        f"{_PARTS}.{name}.get_model_loader" for name in ("load_model_utils", "weight_updater")
    ],
    "backend": [f"{_PARTS}.attention_backend_setup.attn_backend_wrapper"],
    "mixers": ["layers.attention.linear.selection.backend_builds_gdn_dispatcher"],
    "pass": [f"{_RUNNER}.forward"],
    "sample": [f"{_RUNNER}.sample"],
    "score": [f"{_RUNNER}.compute_logprobs_only"],
    "normaliser": ["layers.logprob_processor.compute_row_log_normalizer"],
    "draw": ["layers.sampler.sampling_from_probs_torch"],
    "request": ["managers.scheduler:Scheduler.handle_generate_request"],
    "resume": ["managers.scheduler:Scheduler.continue_generation"],
    "update": [f"{_UPDATES}.plugin_weight_update"],
    "release": [f"{_UPDATES}.release_memory_occupation"],
    "tensors": [f"{_PARTS}.weight_updater:WeightUpdater.update_weights_from_tensor"],
}


def patch(purpose: str, around: Callable[..., Any]) -> None:
    """`around` gets the stock function first. SGLang's own registry would swallow a failure."""
    for path in _PATCHED[purpose]:
        place, _, name = path.rpartition(".")
        owner = pkgutil.resolve_name(f"sglang.srt.{place}")
        setattr(owner, name, _wrapped(getattr(owner, name), around))


def _wrapped(stock: Callable[..., Any], around: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(stock)
    def patched(*args: Any, **keywords: Any) -> Any:
        return around(stock, *args, **keywords)

    return patched


def always_use_normaliser(logits_processor: Any) -> None:
    """Prompt logprobs have two other ways, by `log_softmax` and by a fused top-k."""
    from sglang.srt.layers import logsumexp

    logits_processor.input_logprob_processor.enable_fast_input_logprobs = True
    logsumexp.FUSED_TOPK_MAX_K = 0


def restore_config_classes() -> None:
    """SGLang puts its own in place of some of transformers', whose models can't take them."""
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING, CONFIG_MAPPING_NAMES

    added = CONFIG_MAPPING._extra_content
    for name in added.keys() & CONFIG_MAPPING_NAMES.keys():
        if added[name].__module__.startswith("sglang."):
            del added[name]


def reject(scheduler: Any, request: Any, cause: str) -> None:
    """Answer with status 400. The scheduler's usual way would still run the model once."""
    from sglang.srt.disaggregation.utils import prepare_abort

    made = scheduler._create_generation_req(
        request,
        request.rid,
        request.input_text,
        request.input_ids or array("q"),  # embeddings come without any
        request.sampling_params,
        vocab_size=scheduler.model_config.token_id_vocab_size,
        http_worker_ipc=request.http_worker_ipc,
        stream=request.stream,
    )
    prepare_abort(made, cause, status_code=HTTPStatus.BAD_REQUEST)
    scheduler.request_retirer.retire_unadmitted(made)
