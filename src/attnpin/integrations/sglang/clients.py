"""Reach the plug-in's schedulers: in a `sglang.Engine`, or behind its server."""

import asyncio
import json
import os
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn

from attnpin.engine.sending import send_update
from attnpin.ops.banning import BannedTokens

NAME = "attnpin"  # of our config parser, attention backend and handler of updates


def update_weights(
    engine: Any,
    model: nn.Module,
    *,
    adapters_only: bool = False,
    banned_tokens: BannedTokens = None,
    version: int | str | None = None,
    already_loaded: bool = False,
) -> None:
    """Make an SGLang engine compute what `model` does now, prove it, and empty its radix cache.

    LoRA adapters stay unmerged. A float32 head comes along, and so does the autocast that this is
    called under. Running requests wait, and go on as if the new weights had read all their tokens.
    If it raises `ValueError`, the engine is as it was, or has aborted its requests and refuses new
    ones until another update succeeds.

    Args:
        engine: a `sglang.Engine`, or a server's URL, started with ATTNPIN_SGLANG=1. If the weights
            are sharded, call this on every rank, with `None` on those that have no engine.
        model: the trainer's model, bare or wrapped by PEFT, DDP, FSDP2 or `attnpin.compile`.
        adapters_only: send no base weights, because the engine has them already.
        banned_tokens: what you pass to `score`. An engine that bans any must be told each time.
        version: becomes SGLang's `weight_version`.
        already_loaded: SGLang's own calls have brought the weights, so only check and prove them.
    """
    connect = None if engine is None else partial(client_for, engine, version)
    send_update(model, adapters_only, connect, banned_tokens, version, already_loaded)


class Client:
    shares_process = False
    version: str | None = None

    def call(self, route: str, **fields: Any) -> dict[str, Any]:
        """SGLang's HTTP routes and its manager's methods have the same names."""
        raise NotImplementedError

    def is_paused(self) -> bool:
        raise NotImplementedError

    def ask(self, method: str, *args: Any) -> None:
        reply = self.call(
            "plugin_weight_update",
            handler=NAME,
            payload={"method": method, "given": args[0]},
            weight_version=self.version if method == "prove" else None,
        )
        if not reply["success"]:
            raise ValueError(reply["message"])

    def reset_prefix_cache(self) -> None:
        """The scheduler does that for itself, before it runs anything under other weights."""

    @contextmanager
    def paused(self) -> Iterator[None]:
        """An engine that was paused already stays so."""
        if was_running := not self.is_paused():
            self.call("pause_generation", mode="retract")
        try:
            yield
        finally:
            if was_running:
                self.call("continue_generation", torch_empty_cache=False)


class Local(Client):
    def __init__(self, engine: Any) -> None:
        self.manager, self.info = engine.tokenizer_manager, engine.server_args.resolved_dict()
        self.loop = self.manager.event_loop or engine.loop
        try:
            blocked = asyncio.get_running_loop()
        except RuntimeError:
            return
        if blocked is self.loop:
            raise RuntimeError(
                "update_weights would block the event loop that this engine needs. Call it from "
                "another thread: await asyncio.to_thread(update_weights, engine, model)."
            )

    def call(self, route: str, **fields: Any) -> dict[str, Any]:
        from sglang.srt.managers import io_struct

        message = getattr(io_struct, f"{route.title().replace('_', '')}ReqInput")(**fields)
        work = getattr(self.manager, route)(message)
        if self.loop.is_running():
            reply = asyncio.run_coroutine_threadsafe(work, self.loop).result()
        else:
            reply = self.loop.run_until_complete(work)
        return {} if reply is None else {"success": reply.success, "message": reply.message}

    def is_paused(self) -> bool:
        return self.manager.is_pause


class Server(Client):
    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        self.info = json.load(self._open("server_info"))

    def call(self, route: str, **fields: Any) -> dict[str, Any]:
        return json.load(self._open(route, json.dumps(fields).encode(), usual=400))

    def is_paused(self) -> bool:
        return self._open("ready", usual=503).status != 200

    def _open(self, route: str, body: bytes | None = None, usual: int = 200) -> Any:
        try:
            request = urllib.request.Request(f"{self.url}/{route}", body)
            request.add_header("Content-Type", "application/json")
            if key := os.environ.get("SGLANG_ADMIN_API_KEY"):
                request.add_unredirected_header("Authorization", f"Bearer {key}")
            return urllib.request.urlopen(request)
        except urllib.error.URLError as error:
            if getattr(error, "code", None) == usual:
                return error
            raise ConnectionError(
                f"{self.url}/{route} failed ({error}). Give the server's URL without /v1, and "
                "start it with ATTNPIN_SGLANG=1. Set one SGLANG_ADMIN_API_KEY for it and for this "
                "process; any --api-key must be the same."
            ) from error


def client_for(engine: Any, version: int | str | None = None) -> Client:
    """Refuses an engine that runs without the plug-in."""
    client: Local | Server
    if isinstance(engine, str) and engine.startswith(("http://", "https://")):
        client = Server(engine)
    elif hasattr(engine, "tokenizer_manager"):
        client = Local(engine)
    else:
        shown = repr(engine) if isinstance(engine, str) else f"a {type(engine).__name__}"
        raise TypeError(
            f"engine is {shown}; it must be a sglang.Engine, or a URL such as "
            "'http://127.0.0.1:30000'."
        )
    if client.info.get("attention_backend") != NAME:
        raise ValueError(
            "This SGLang engine runs without attnpin's plug-in, so its logprobs differ from any "
            "trainer's. Set ATTNPIN_SGLANG=1 before it starts, and name attnpin in any "
            "SGLANG_PLUGINS."
        )
    client.version = None if version is None else str(version)
    return client
