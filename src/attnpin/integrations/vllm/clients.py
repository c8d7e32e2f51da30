"""Reach the plug-in's workers, whether in a `vllm.LLM` or behind `vllm serve`."""

import json
import urllib.error
import urllib.request
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from torch import nn

from attnpin.compat import vllm as internals
from attnpin.engine.sending import send_update


def update_weights(engine: Any, model: nn.Module, *, adapters_only: bool = False) -> None:
    """Make a vLLM engine compute what `model` does now, prove it, and empty its prefix cache.

    LoRA adapters stay unmerged. A float32 head comes along, and so does the autocast that this is
    called under. If it raises `ValueError`, the engine is as it was, or refuses to sample until
    another update succeeds.

    Args:
        engine: a `vllm.LLM`, or a server's URL, started with ATTNPIN_VLLM=1. If the weights are
            sharded, call this on every rank, with `None` on those that have no engine to update.
        model: the trainer's model, bare or wrapped by PEFT, DDP, FSDP2 or `attnpin.compile`.
        adapters_only: send no base weights, because the engine has them already.
    """
    send_update(model, adapters_only, None if engine is None else partial(_checked_client, engine))


def _checked_client(engine: Any) -> "Client":
    client = client_for(engine)
    client.describe()
    return client


class Client:
    shares_process = False

    def call(self, method: str, *args: Any) -> list[Any]:
        """Each worker's answer."""
        raise NotImplementedError

    def describe(self) -> dict[str, Any]:
        """Refuses an engine that runs without the plug-in."""
        if "attnpin." not in self._worker_class():
            raise ValueError(
                "This vLLM engine runs without attnpin's plug-in, so its logprobs differ from any "
                "trainer's. Set ATTNPIN_VLLM=1 in its environment before vLLM is imported."
            )
        return self.call("attnpin_describe")[0]

    def ask(self, method: str, *args: Any) -> None:
        for error in filter(None, self.call("attnpin_ask", method, *args)):
            raise ValueError(error)

    def paused(self) -> AbstractContextManager[object]:
        return nullcontext()

    def reset_prefix_cache(self) -> None:
        if not self._reset():
            raise RuntimeError(
                "The engine is running requests, whose cached keys come from its present weights. "
                "Let them finish, and update it again."
            )

    def _worker_class(self) -> str:
        raise NotImplementedError

    def _reset(self) -> bool:
        raise NotImplementedError


class Local(Client):
    def __init__(self, llm: Any) -> None:
        self.llm = llm
        self.shares_process = internals.shares_process(llm)

    def call(self, method: str, *args: Any) -> list[Any]:
        return self.llm.collective_rpc(method, args=args)

    def _worker_class(self) -> str:
        return self.llm.llm_engine.vllm_config.parallel_config.worker_cls

    def _reset(self) -> bool:
        return self.llm.reset_prefix_cache()


class Server(Client):
    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")

    def call(self, method: str, *args: Any) -> list[Any]:
        return self._request("collective_rpc", {"method": method, "args": args})["results"]

    def _worker_class(self) -> str:
        config = self._request("server_info?config_format=json")["vllm_config"]
        return config["parallel_config"]["worker_cls"]

    def _reset(self) -> bool:
        return self._request("reset_prefix_cache", {})["success"]

    def _request(self, path: str, body: Any = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json"}
        try:
            with urllib.request.urlopen(
                urllib.request.Request(f"{self.url}/{path}", data, headers)
            ) as response:
                return json.load(response)
        except urllib.error.URLError as error:
            raise ConnectionError(
                f"{self.url}/{path} failed ({error}). Give the server's URL without /v1, and "
                "start it with ATTNPIN_VLLM=1 and VLLM_SERVER_DEV_MODE=1."
            ) from error


def client_for(engine: Any) -> Client:
    if isinstance(engine, str) and engine.startswith(("http://", "https://")):
        return Server(engine)
    if hasattr(engine, "llm_engine"):
        return Local(engine)
    shown = repr(engine) if isinstance(engine, str) else f"a {type(engine).__name__}"
    raise TypeError(
        f"engine is {shown}; it must be a vllm.LLM, or a URL such as 'http://127.0.0.1:8000'."
    )
