"""Read a checkpoint as a trainer does: through transformers, with none of vLLM's conversions."""

import copy
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from transformers import AutoConfig, PreTrainedConfig
from vllm.model_executor.model_loader import DefaultModelLoader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms import current_platform
from vllm.transformers_utils.config_parser_base import ConfigParserBase

from attnpin.hf import loading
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
        if objection := loading.objection(whole):
            raise InvarianceError(f"ATTNPIN_VLLM is on, but {model} {objection}")
        shown = copy.deepcopy(whole.get_text_config())
        device_type = current_platform.device_type
        shown.attnpin_states = loading.kinds_of_states(whole, trust_remote_code, device_type)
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
    config = loading.overridden(config, model_config.hf_overrides)
    return loading.load(
        model_config.model, config, model_config.dtype, dummy, with_images, **source
    )
