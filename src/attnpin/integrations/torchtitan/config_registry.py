"""For `--module attnpin.integrations.torchtitan`: each of torchtitan's own Llama 3 and Qwen3
configs, under its own name, through `invariant_config`."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from inspect import isfunction
from typing import Any

from torchtitan.models.common.moe import MoE

from attnpin.dispatch.environment import warn_once
from attnpin.integrations import torchtitan

_REGISTRIES = [f"torchtitan.models.{family}.config_registry" for family in ("llama3", "qwen3")]


def __dir__() -> list[str]:
    return list(_stock_configs())


def __getattr__(name: str) -> Callable[[], Any]:
    if name.startswith("_") or name not in _stock_configs():
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return partial(_invariant, _stock_configs()[name])


def _stock_configs() -> dict[str, Callable[[], Any]]:
    found = (item for home in _REGISTRIES for item in vars(import_module(home)).items())
    return {name: x for name, x in found if isfunction(x) and x.__module__ in _REGISTRIES}


def _invariant(stock: Callable[[], Any]) -> Any:
    config = stock()
    for _, mixture, *_ in config.traverse(MoE.Config):
        if mixture.load_balance_coeff is not None:
            mixture.load_balance_coeff = None
            warn_once(
                "transformers' Qwen3-MoE has no bias on its routers, so this config turns off "
                "load_balance_coeff: nothing balances the experts, and no checkpoint's biases "
                "are read."
            )
    return torchtitan.invariant_config(config)
