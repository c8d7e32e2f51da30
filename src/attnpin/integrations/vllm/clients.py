"""Reach the plug-in's workers: in a `vllm.LLM`, in an `AsyncLLM`, or behind `vllm serve`."""

import asyncio
import json
import urllib.error
import urllib.request
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn

from attnpin.compat import vllm as internals
from attnpin.engine.sending import send_update
from attnpin.ops.banning import BannedTokens


def update_weights(
    engine: Any,
    model: nn.Module,
    *,
    adapters_only: bool = False,
    banned_tokens: BannedTokens = None,
    version: int | str | None = None,
) -> None:
    """Make a vLLM engine compute what `model` does now, prove it, and empty its prefix cache.

    LoRA adapters stay unmerged. A float32 head comes along, and so does the autocast that this is
    called under. Running requests wait, and go on as if the new weights had read all their tokens.
    If it raises `ValueError`, the engine is as it was, or has aborted its requests and refuses new
    ones until another update succeeds.

    Args:
        engine: a `vllm.LLM`, an `AsyncLLM`, or a server's URL, started with ATTNPIN_VLLM=1. If the
            weights are sharded, call this on every rank, with `None` on those that have no engine.
        model: the trainer's model, bare or wrapped by PEFT, DDP, FSDP2 or `attnpin.compile`.
        adapters_only: send no base weights, because the engine has them already.
        banned_tokens: what you pass to `score`. An engine that bans any must be told each time.
        version: the name, in a completion's `weight_versions`, of the tokens drawn from now on.
    """
    connect = None if engine is None else partial(_checked_client, engine)
    send_update(model, adapters_only, connect, banned_tokens, version)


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

    @contextmanager
    def paused(self) -> Iterator[None]:
        """An engine that was paused or asleep already stays so."""
        if was_running := not self._is_paused():
            self._pause("keep")
        try:
            yield
        except BaseException:
            if any(self.call("attnpin_objection")):  # a step would end the engine
                self._pause("abort")
            raise
        finally:
            if was_running:
                self._resume()

    def reset_prefix_cache(self) -> None:
        """A paused engine's requests lose their keys too, and compute them again."""
        if not self._reset(running_too=self._is_paused()):
            raise RuntimeError(
                "The engine is running requests, whose cached keys come from its present weights. "
                "Let them finish, and update it again."
            )

    def _worker_class(self) -> str:
        raise NotImplementedError

    def _reset(self, running_too: bool) -> bool:
        raise NotImplementedError

    def _is_paused(self) -> bool:
        raise NotImplementedError

    def _pause(self, mode: str) -> None:
        raise NotImplementedError

    def _resume(self) -> None:
        raise NotImplementedError


class Local(Client):
    def __init__(self, llm: Any) -> None:
        self.llm, self.engine = llm, llm.llm_engine
        self.shares_process = internals.shares_process(llm)

    def call(self, method: str, *args: Any) -> list[Any]:
        return self.llm.collective_rpc(method, args=args)

    def _worker_class(self) -> str:
        return self.engine.vllm_config.parallel_config.worker_cls

    def _reset(self, running_too: bool) -> bool:
        return self.llm.reset_prefix_cache(running_too)

    def _is_paused(self) -> bool:
        return self.engine.is_sleeping()

    def _pause(self, mode: str) -> None:
        if mode == "abort":  # an engine in this process would never report them as ended
            self.engine.abort_request(list(self.engine.output_processor.request_states), True)
        self.engine.sleep(0, mode)

    def _resume(self) -> None:
        self.engine.wake_up(["scheduling"])


class Async(Client):
    """An `AsyncLLM`, from a thread other than its event loop's, which must go on running."""

    def __init__(self, engine: Any) -> None:
        if engine.output_handler is None:
            raise ValueError("This AsyncLLM has no event loop yet. Create it inside a coroutine.")
        self.engine, self.loop = engine, engine.output_handler.get_loop()
        try:
            blocked = asyncio.get_running_loop()
        except RuntimeError:
            blocked = None
        if blocked is self.loop:
            raise RuntimeError(
                "update_weights would block the event loop that this AsyncLLM needs. Call it from "
                "another thread: await asyncio.to_thread(update_weights, engine, model)."
            )

    def call(self, method: str, *args: Any) -> list[Any]:
        return self._run(self.engine.collective_rpc(method, args=args))

    def _worker_class(self) -> str:
        return self.engine.vllm_config.parallel_config.worker_cls

    def _reset(self, running_too: bool) -> bool:
        return self._run(self.engine.reset_prefix_cache(running_too))

    def _is_paused(self) -> bool:
        return self._run(self.engine.is_paused())

    def _pause(self, mode: str) -> None:
        self._run(self.engine.pause_generation(mode=mode, clear_cache=False))

    def _resume(self) -> None:
        self._run(self.engine.resume_generation())

    def _run(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result()


class Server(Client):
    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")

    def call(self, method: str, *args: Any) -> list[Any]:
        return self._request("collective_rpc", {"method": method, "args": args})["results"]

    def _worker_class(self) -> str:
        config = self._request("server_info?config_format=json")["vllm_config"]
        return config["parallel_config"]["worker_cls"]

    def _reset(self, running_too: bool) -> bool:
        answer = self._request(f"reset_prefix_cache?reset_running_requests={running_too}", {})
        return answer.get("success", True)  # vLLM 0.24 doesn't say

    def _is_paused(self) -> bool:
        return self._request("is_paused")["is_paused"]

    def _pause(self, mode: str) -> None:
        self._request(f"pause?mode={mode}&clear_cache=false", {})

    def _resume(self) -> None:
        self._request("resume", {})

    def _request(self, path: str, body: Any = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json"}
        try:
            with urllib.request.urlopen(
                urllib.request.Request(f"{self.url}/{path}", data, headers)
            ) as response:
                return json.loads(response.read() or "{}")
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
    if hasattr(engine, "output_handler"):
        return Async(engine)
    shown = repr(engine) if isinstance(engine, str) else f"a {type(engine).__name__}"
    raise TypeError(
        f"engine is {shown}; it must be a vllm.LLM, an AsyncLLM, or a URL such as "
        "'http://127.0.0.1:8000'."
    )
