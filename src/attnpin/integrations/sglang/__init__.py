"""SGLang as the sampler. The plug-in itself is switched on by ATTNPIN_SGLANG=1."""

from attnpin.integrations.sglang.clients import update_weights

__all__ = ["update_weights"]
