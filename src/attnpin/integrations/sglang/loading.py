"""SGLang is shown only a cache's sizes. transformers reads the checkpoint, as in a trainer."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt.configs.mamba_utils import Mamba2CacheParams, Mamba2StateDType
from sglang.srt.configs.model_config_parser_registry import ModelConfigParserBase
from sglang.srt.hf_transformers.common import get_context_length
from sglang.srt.model_loader.loader import DefaultModelLoader
from sglang.srt.runtime_context import get_server_args
from transformers import AutoConfig, PreTrainedConfig

from attnpin.compat import sglang as internals
from attnpin.engine.adapters import was_trained_with_images
from attnpin.hf import loading
from attnpin.integrations.sglang.caches import sizes_of
from attnpin.integrations.sglang.model import AttnpinForCausalLM
from attnpin.integrations.sglang.refusals import options_of
from attnpin.records.errors import InvarianceError

ARCHITECTURE = AttnpinForCausalLM.__name__


class Shown(PreTrainedConfig):
    """It has none of the names by which SGLang gives a family of models its own treatment."""

    model_type = "attnpin"
    has_states = False
    # Until the model has run. Layers that attend are numbered first.
    attending, mixing, conv_size, recurrent_size = 1, 1, 1, 1

    @property
    def full_attention_layer_ids(self) -> list[int]:
        return list(range(self.attending))

    @property
    def mamba2_cache_params(self) -> Any:
        return Mamba2CacheParams(
            shape=SimpleNamespace(conv=[(self.conv_size, 1)], temporal=(1, 1, self.recurrent_size)),
            layers=list(range(self.attending, self.attending + self.mixing)),
            dtype=Mamba2StateDType(conv=self.dtype, temporal=torch.float32),
        )


class ConfigParser(ModelConfigParserBase):
    def parse(self, model: Any, trust_remote_code: bool, revision: Any = None, **_: Any) -> Shown:
        whole = _config(model, trust_remote_code=trust_remote_code, revision=revision)
        text = whole.get_text_config()
        return Shown(
            architectures=[ARCHITECTURE],
            has_states=bool(loading.kinds_of_states(whole, trust_remote_code, "cpu")),
            dtype=whole.dtype,
            vocab_size=text.vocab_size,
            hidden_size=text.hidden_size,
            max_position_embeddings=get_context_length(text),
            eos_token_id=getattr(whole, "eos_token_id", None)
            or getattr(text, "eos_token_id", None),
            num_hidden_layers=2,
            num_attention_heads=1,
        )


class Loader(DefaultModelLoader):
    """The model gets its weights as it is built. Updates from disk take the base's path."""

    def __init__(self, load_config: Any) -> None:
        self.load_config = load_config

    def load_model(self, *, model_config: Any, device_config: Any) -> AttnpinForCausalLM:
        if not isinstance(model_config.hf_config, Shown):
            raise InvarianceError(
                "ATTNPIN_SGLANG was set after SGLang had loaded its plug-ins in the process that "
                "started this engine. Set it before the first engine."
            )
        options = options_of(get_server_args().model_loader_extra_config)
        dummy = get_server_args().load_format == "dummy"
        with_images = options.adapter is not None and was_trained_with_images(options.adapter)
        loaded = _load(model_config, model_config.model_path, dummy, with_images)
        model = AttnpinForCausalLM(loaded, model_config, device_config.device, options)
        model.served.weights.dummy = dummy
        _show_sizes(model_config, model.served.layers)
        return model

    def _get_weights_iterator(self, source: Any) -> Any:
        model = AttnpinForCausalLM.running
        with_images = model.served.model.config.get_text_config() is not model.served.model.config
        return _load(model.model_config, source.model_or_path, False, with_images).state_dict()

    def load_weights_and_postprocess(self, model: Any, weights: Any, device: Any) -> None:
        model.load_weights(weights.items())


def keep_float32(stock: Callable[..., torch.dtype], config: Any, dtype: Any) -> torch.dtype:
    """By default SGLang would run such a checkpoint in float16."""
    return stock(config, config.dtype or torch.float32 if dtype == "auto" else dtype)


def _config(name: str, **source: Any) -> Any:
    internals.restore_config_classes()
    config = AutoConfig.from_pretrained(name, **source)
    if objection := loading.objection(config):
        raise InvarianceError(f"ATTNPIN_SGLANG is on, but {name} {objection}")
    return config


def _load(model_config: Any, name: str, dummy: bool, with_images: bool) -> Any:
    settings = get_server_args()
    source = {"revision": settings.revision, "trust_remote_code": settings.trust_remote_code}
    source["cache_dir"] = settings.download_dir
    config = loading.overridden(_config(name, **source), model_config.model_override_args)
    return loading.load(name, config, model_config.dtype, dummy, with_images, **source)


def _show_sizes(config: Any, layers: list[Any]) -> None:
    """SGLang makes its pools after the model. To it, a token's keys are one wide head."""
    shown, sizes = config.hf_config, sizes_of(layers, config.dtype)
    shown.attending, shown.mixing, width, shown.conv_size, shown.recurrent_size = sizes
    shown.dtype = config.dtype
    for each in (config, shown):
        each.num_hidden_layers = each.num_attention_layers = shown.attending + shown.mixing
        each.head_dim = each.v_head_dim = each.swa_head_dim = each.swa_v_head_dim = width
        each.num_key_value_heads = 1
