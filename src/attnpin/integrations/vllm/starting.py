"""Start a quiet engine with the plug-in, in this process, for attnpin's own commands."""

import importlib.util
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from attnpin.integrations.vllm.clients import client_for

DEFAULTS = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
    "VLLM_NO_USAGE_STATS": "1",
}


def check_installed() -> None:
    if importlib.util.find_spec("vllm") is None:
        raise ImportError(
            "This needs vLLM, which is not installed. In a clone of attnpin, run: "
            'pip install ".[vllm]"'
        )


@contextmanager
def running_engine(model: str, **settings: Any) -> Iterator[Any]:
    """A `vllm.LLM` that takes and gives token ids."""
    check_installed()
    os.environ.update(DEFAULTS | dict(os.environ), ATTNPIN_VLLM="1")
    # vLLM applies this only once an engine is configured, and warns of much before that.
    logging.getLogger("vllm").setLevel(os.environ["VLLM_LOGGING_LEVEL"].upper())
    from vllm import LLM

    llm = LLM(model, skip_tokenizer_init=True, **settings)
    try:
        client_for(llm).describe()
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()
