"""Put the pinned model in the place of all of SGLang's, in a process that has opted in."""

import os
from collections.abc import Callable
from typing import Any

from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
from sglang.srt.configs import linear_attn_model_registry as hybrids
from sglang.srt.configs.model_config_parser_registry import register_model_config_parser
from sglang.srt.layers.attention.attention_registry import register_attention_backend
from sglang.srt.platforms import current_platform

from attnpin.compat import sglang as internals
from attnpin.integrations.sglang import loading, model, refusals, sampling, scheduling
from attnpin.integrations.sglang.caches import Backend
from attnpin.integrations.sglang.clients import NAME

# SGLang's overlap needs streams, and its grammars compiled kernels. A busy wait would take a core.
_ON_A_CPU = {"disable_overlap_schedule": True, "grammar_backend": "none", "sleep_on_idle": True}


def register() -> None:
    # With any package named, the registry doesn't import SGLang's own hundreds of models.
    os.environ.setdefault("SGLANG_EXTERNAL_MODEL_PACKAGE", "attnpin_sglang")
    from sglang.srt.models.registry import ModelRegistry

    internals.restore_config_classes()
    register_resolution_hook("validate_removed_options")(_configure)  # the first step
    register_model_config_parser(NAME)(loading.ConfigParser)
    ModelRegistry.models[loading.ARCHITECTURE] = model.AttnpinForCausalLM
    register_attention_backend(NAME)(Backend)
    hybrids.register_linear_attn_model(
        hybrids.LinearAttnModelSpec(
            loading.Shown, NAME, config_predicate=lambda shown: shown.has_states
        )
    )
    internals.patch("dtype", loading.keep_float32)
    internals.patch("loader", lambda _, load_config, model_config: loading.Loader(load_config))
    internals.patch("backend", lambda _, runner, backend: backend)  # it serves mixers too
    internals.patch("mixers", lambda *_: False)  # so SGLang chooses no kernels for them
    internals.patch("pass", model.before_pass)
    internals.patch("sample", sampling.sample)
    internals.patch("score", sampling.score)
    internals.patch("normaliser", lambda _, logits_RV: sampling.normaliser(logits_RV))
    internals.patch("request", scheduling.admit)
    internals.patch("resume", scheduling.resume)
    internals.patch("update", scheduling.answer)
    internals.patch("release", scheduling.release)
    internals.patch("tensors", scheduling.load_tensors)
    if current_platform.is_cpu():
        internals.patch("draw", sampling.draw)


def _configure(settings: Any, stock: Callable[[Any], None]) -> None:
    """A process whose plug-in didn't load knows neither of our names, and so can't start."""
    refusals.check_settings(settings)
    stock(settings)
    ours: dict[str, Any] = {"model_config_parser": NAME, "attention_backend": NAME}
    ours |= {"disable_prefill_cuda_graph": True, "disable_flashinfer_autotune": True}
    if settings.load_format == "dummy":  # whose request would be refused
        ours["skip_server_warmup"] = True
    if current_platform.is_cpu():
        ours |= _ON_A_CPU
    declare_resolution(settings, NAME, **ours)
