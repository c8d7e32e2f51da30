"""Read a checkpoint as a trainer does: through transformers, with none of vLLM's conversions."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import AutoConfig, PreTrainedConfig
from vllm.model_executor.model_loader import DefaultModelLoader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms import current_platform
from vllm.transformers_utils.config_parser_base import ConfigParserBase

from attnpin.hf.mixers import state_shapes
from attnpin.records.errors import InvarianceError

ARCHITECTURES = ("AttnpinForCausalLM", "AttnpinHybridForCausalLM")
LOAD_FORMAT = "attnpin"
LOAD_FORMATS = ("auto", "hf", "safetensors", "pt", "dummy", LOAD_FORMAT)


class ConfigParser(ConfigParserBase):
    """Shows vLLM a text model of our architecture. The model reads its config for itself."""

    def parse(
        self,
        model: Any,
        trust_remote_code: bool,
        revision: str | None = None,
        code_revision: str | None = None,
        token: Any = None,
        **_: Any,
    ) -> tuple[dict[str, Any], PreTrainedConfig]:
        whole = AutoConfig.from_pretrained(
            model,
            trust_remote_code=trust_remote_code,
            revision=revision,
            code_revision=code_revision,
            token=token,
        )
        if getattr(whole, "quantization_config", None):
            raise InvarianceError(
                f"ATTNPIN_VLLM is on, but {model} is a quantised checkpoint, and quantised layers "
                "are not invariant. Use float32, bfloat16 or float16 weights."
            )
        if whole.is_encoder_decoder:
            raise InvarianceError(
                f"ATTNPIN_VLLM is on, but {model} is an encoder-decoder; it serves only decoders."
            )
        shown = copy.deepcopy(whole.get_text_config())
        shown.attnpin_states = _state_shapes(whole, trust_remote_code)
        shown.architectures = [ARCHITECTURES[bool(shown.attnpin_states)]]
        shown.dtype = whole.dtype
        # Text needs one position a token. With this key vLLM would ask the model for three.
        (getattr(shown, "rope_parameters", None) or {}).pop("mrope_section", None)
        return shown.to_dict(), shown


class Loader(DefaultModelLoader):
    """The model loads its weights as it is built. Trainers read their updates with the base."""

    def __init__(self, load_config: Any) -> None:
        plain = copy.copy(load_config)
        plain.load_format, plain.model_loader_extra_config = "hf", {}
        super().__init__(plain)

    def download_model(self, model_config: Any) -> None:
        pass

    def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> nn.Module:
        return initialize_model(vllm_config, model_config=model_config, prefix=prefix).eval()

    def load_weights(self, model: Any, model_config: Any) -> None:
        model.load_weights(self.get_all_weights(model_config, model))

    def get_all_weights(self, model_config: Any, model: Any) -> Iterator[tuple[str, Tensor]]:
        with_images = model.served.model.config.get_text_config() is not model.served.model.config
        yield from load(model_config, self.load_config, False, with_images).state_dict().items()


def take_over(load_config: Any) -> None:
    if load_config.load_format == "dummy":
        load_config.model_loader_extra_config = {"dummy": True}
    load_config.load_format = LOAD_FORMAT


def is_dummy(load_config: Any) -> bool:
    return bool(load_config.model_loader_extra_config.get("dummy"))


def load(model_config: Any, load_config: Any, dummy: bool, with_images: bool) -> Any:
    """The transformers model, on the CPU."""
    source = {
        "revision": model_config.revision,
        "code_revision": model_config.code_revision,
        "trust_remote_code": model_config.trust_remote_code,
        "token": model_config.hf_token,
        "cache_dir": load_config.download_dir,
    }
    config = AutoConfig.from_pretrained(model_config.hf_config_path or model_config.model, **source)
    config = _overridden(config, model_config.hf_overrides)
    auto = _auto_class(config, with_images)
    with _torchs_defaults():
        if dummy:
            trust = model_config.trust_remote_code
            return auto.from_config(config, dtype=model_config.dtype, trust_remote_code=trust)
        model, report = auto.from_pretrained(
            model_config.model,
            config=config,
            dtype=model_config.dtype,
            output_loading_info=True,
            **source,
        )
    if missing := sorted(report["missing_keys"]):
        raise ValueError(
            f"{model_config.model} lacks {len(missing)} of a {type(model).__name__}'s tensors, "
            f"such as {missing[0]}. Give vLLM the checkpoint of a whole causal language model."
        )
    return model


def _auto_class(config: Any, with_images: bool = False) -> Any:
    with_images = with_images or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if with_images and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def _state_shapes(config: Any, trust_remote_code: bool) -> list[Any]:
    """Those of each kind of layer that mixes tokens without attention."""
    with torch.device("meta"):
        model = _auto_class(config).from_config(
            copy.deepcopy(config), trust_remote_code=trust_remote_code
        )
    shapes = (state_shapes(module, current_platform.device_type) for module in model.modules())
    return list(dict.fromkeys(filter(None, shapes)))


def _overridden(config: Any, overrides: Any) -> Any:
    if callable(overrides):
        return overrides(config)
    for name, value in overrides.items():
        owner = config if hasattr(config, name) else config.get_text_config()
        if isinstance(getattr(owner, name, None), PreTrainedConfig):
            _overridden(getattr(owner, name), value)
        else:
            setattr(owner, name, value)
    return config


@contextmanager
def _torchs_defaults() -> Iterator[None]:
    """Tables that a model computes as it is built, such as rotary ones, depend on these."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.device("cpu"):
            yield
    finally:
        torch.set_default_dtype(before)
