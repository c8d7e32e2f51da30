"""Start a quiet engine with the plug-in, for attnpin's own commands."""

import importlib.util
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from attnpin.integrations.sglang.clients import client_for

DEFAULTS = {"SGLANG_HOST_IP": "127.0.0.1", "MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}


def check_installed() -> None:
    if importlib.util.find_spec("sglang") is None:
        raise ImportError(
            "This needs SGLang, which is not installed. Run it in an environment that has "
            "sglang==1.0.1 and attnpin."
        )


@contextmanager
def running_engine(model: str, device: str, rows: int, length: int, **more: Any) -> Iterator[Any]:
    """A `sglang.Engine` that takes and gives token ids, for so many rows of that length."""
    check_installed()
    os.environ.update(DEFAULTS | dict(os.environ), ATTNPIN_SGLANG="1")
    if device == "cpu":
        os.environ["SGLANG_USE_CPU_ENGINE"] = "1"
    else:
        more["mem_fraction_static"] = 0.4  # the trainer's copy is there too
    from sglang import Engine

    with Engine(
        model_path=model,
        skip_tokenizer_init=True,
        max_running_requests=rows,
        max_total_tokens=2 * rows * (length + 8),  # SGLang keeps some in reserve
        max_mamba_cache_size=4 * rows,
        **more,
    ) as engine:
        client_for(engine)
        yield engine
