"""A trainer's side of a weight update."""

import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors.torch import save_file
from torch import Tensor

from attnpin.dispatch.environment import warn_once
from attnpin.distributed import checksums
from attnpin.engine.sources import source_of

_FILE_BYTES = 2**30


class Client(Protocol):
    """Reaches every worker of one engine."""

    shares_process: bool

    def ask(self, method: str, *args: Any) -> None:
        """Call that method of `Served`, and raise `ValueError` for what it objects to."""

    def reset_prefix_cache(self) -> None:
        """Fails if requests are running, unless they are paused."""

    def paused(self) -> AbstractContextManager[object]:
        """Requests wait meanwhile, and go on under the new weights."""


def send_update(
    model: Any,
    adapters_only: bool,
    connect: Callable[[], Client] | None,
    banned_tokens: Any = None,
    version: int | str | None = None,
    already_loaded: bool = False,
) -> None:
    """On every rank that shares the weights. One that has no engine to update can't `connect`."""
    update = Update(model, adapters_only, banned_tokens, version, already_loaded)
    with update.peers.together():
        try:
            if connect is not None:
                client = connect()
                with client.paused():
                    update.announce(client)
                    update.send(client)
                    update.prove(client)
        finally:
            update.skip_rest()


class Update:
    """All ranks that share the weights make one, and either send it or `skip_rest`."""

    def __init__(
        self,
        model: Any,
        adapters_only: bool,
        banned_tokens: Any = None,
        version: int | str | None = None,
        already_loaded: bool = False,  # by the host, so checksums go in the parameters' place
    ) -> None:
        source = source_of(model)
        self.peers = source.peers
        self.manifest = source.manifest(adapters_only).stating(banned_tokens, version)
        self.proof = source.proof() if self.manifest.setup else None
        if self.proof is None:
            warn_once(
                "The trainer's model isn't pinned with invariant=True, so its logprobs will differ "
                "from the engine's, and the update can't be checked."
            )
        if already_loaded:
            found, wanted = source.tensors(self.manifest), self.manifest.parameters
            sums = {name: checksums.whole_checksum(x) for name, x in found if name in wanted}
            self.manifest.unsent.update(zip(sums, checksums.read([*sums.values()]), strict=True))
        self.tensors = source.tensors(self.manifest)

    def announce(self, client: Client) -> None:
        client.reset_prefix_cache()
        client.ask("expect", json.dumps(self.manifest._asdict()))

    def send(self, client: Client) -> None:
        if client.shares_process:
            for name, tensor in self.tensors:
                client.ask("load", {name: tensor})
            return
        with tempfile.TemporaryDirectory(prefix="attnpin-") as folder:
            for index, tensors in enumerate(self._files()):
                path = Path(folder, f"{index}.safetensors")
                save_file(tensors, path)
                client.ask("load", str(path))
                path.unlink()

    def prove(self, client: Client) -> None:
        client.reset_prefix_cache()
        client.ask("prove", json.dumps(self.proof))

    def skip_rest(self) -> None:
        """Gathering takes every rank, so one that has nothing more to send must still join in."""
        for _ in self.tensors:
            pass

    def _files(self) -> Iterator[dict[str, Tensor]]:
        held: dict[str, Tensor] = {}
        for name, tensor in self.tensors:
            held[name] = tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
            if sum(x.nbytes for x in held.values()) >= _FILE_BYTES:
                yield held
                held = {}
        if held:
            yield held
