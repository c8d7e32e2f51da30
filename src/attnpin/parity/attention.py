"""Try each backend's attention against each line of the guarantee."""

import hashlib
import json
import math
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnpin.backends.registry import BACKENDS
from attnpin.dispatch.api import attention, explain
from attnpin.dispatch.variants import HEADS, VARIANTS, sequence
from attnpin.parity.agreement import agreement
from attnpin.parity.batching import thread_count
from attnpin.records.errors import BackendError
from attnpin.records.policy import Policy

WIDTH = 64
_LAYOUT = ("key_mask", "kv_lens", "block_table", "cu_seqlens_q")

SAME, DIFFERS, UNSUPPORTED, NOT_TRIED = "same", "differs", "unsupported", "not tried"
PROCESS = "another process"


class Trial:
    """One sequence through one backend. Each method gives pairs of tensors that must be equal."""

    def __init__(self, backend: str, device: str, dtype: torch.dtype) -> None:
        self.call = sequence(WIDTH, WIDTH, device, dtype)
        self.inputs = self.call.q, self.call.k, self.call.v
        strict = Policy(backend, invariant=True)
        self.promised = explain(*self.inputs, causal=True, policy=strict).backend is not None
        self.backend, policy = backend, strict if self.promised else _lax(backend)
        self.attend = partial(attention, causal=True, policy=policy)
        self.alone = self.attend(*self.inputs)

    def variants(self, line: str) -> Iterator[tuple[Tensor, Tensor]]:
        for call, found, tokens in VARIANTS[line](self.call):
            layout = {name: getattr(call, name) for name in _LAYOUT}
            with torch.enable_grad():
                out = self.attend(call.q, call.k, call.v, **layout)
            yield out[found], self.alone[0, tokens]

    def threads(self) -> Iterator[tuple[Tensor, Tensor]]:
        for count in (1, 5):
            with thread_count(count):
                out = self.attend(*self.inputs)
            yield out, self.alone

    def gradients(self) -> Iterator[tuple[Tensor, Tensor]]:
        yield from zip(self._gradients(1), self._gradients(5), strict=True)

    def compilation(self) -> Iterator[tuple[Tensor, Tensor]]:
        # Generating code around an opaque kernel would only cost time, but flex needs it to fuse.
        compiler = "inductor" if self.backend == "flex" else "aot_eager"
        compiled = torch.compile(self.attend, backend=compiler, dynamic=False)
        yield compiled(*self.inputs), self.alone

    def digest(self) -> str:
        bits = self.alone.cpu().contiguous().view(torch.uint8)
        return hashlib.sha256(bits.numpy().tobytes()).hexdigest()

    def _gradients(self, threads: int) -> tuple[Tensor, ...]:
        leaves = [x.clone().requires_grad_() for x in self.inputs]
        with thread_count(threads), torch.enable_grad():
            return torch.autograd.grad(self.attend(*leaves), leaves, self.call.q)


LINES: dict[str, Callable[[Trial], Iterable[tuple[Tensor, Tensor]]]] = {
    **{line: partial(Trial.variants, line=line) for line in VARIANTS},
    "gradients at any thread count": Trial.gradients,
    "thread count": Trial.threads,
    "compilation": Trial.compilation,
}
# The lines for which flex compiles another kernel.
_RECOMPILING = ("batch size and neighbours", "decoding", "thread count", "compilation")


class BackendResult(NamedTuple):
    promised: bool  # it accepts invariant=True here
    lines: dict[str, str]  # SAME, DIFFERS, UNSUPPORTED or NOT_TRIED

    @property
    def ok(self) -> bool:
        return not self.promised or DIFFERS not in self.lines.values()


def check_backends(
    backends: list[str],
    device: str,
    dtype: torch.dtype,
    progress: Callable[[str], None],
    allowance: float = math.inf,
) -> dict[str, BackendResult]:
    """After `allowance` seconds, a backend that promises nothing is spared the costly lines."""
    results, digests = {}, {}
    for backend in backends:
        progress(f"{backend}: one sequence")
        started = time.monotonic()
        trial = Trial(backend, device, dtype)
        deadline = math.inf if trial.promised else started + allowance
        lines = dict.fromkeys([*LINES, PROCESS], NOT_TRIED)
        results[backend] = BackendResult(trial.promised, lines)
        for line, pairs in LINES.items():
            if line not in _RECOMPILING or time.monotonic() < deadline:
                progress(f"{backend}: {line}")
                lines[line] = _outcome(pairs(trial))
        if time.monotonic() < deadline:
            digests[backend] = trial.digest()
    progress(PROCESS)
    for backend, digest in _digests_elsewhere(list(digests), device, dtype).items():
        results[backend].lines[PROCESS] = SAME if digest == digests[backend] else DIFFERS
    return results


def usable_backends(device: str, dtype: torch.dtype) -> list[str]:
    """Those that are installed, permitted by the environment, and take such tensors."""
    x = torch.zeros(1, 2, HEADS, WIDTH, device=device, dtype=dtype)

    def fits(name: str) -> bool:
        try:
            return explain(x, x, x, causal=True, policy=_lax(name)).backend is not None
        except (BackendError, ValueError):  # a variable excludes it
            return False

    return list(filter(fits, BACKENDS))


def _lax(backend: str) -> Policy:
    return Policy(backend, invariant=False)


def _outcome(pairs: Iterable[tuple[Tensor, Tensor]]) -> str:
    try:
        return SAME if all(agreement(*pair).exact for pair in pairs) else DIFFERS
    except BackendError:
        return UNSUPPORTED


def _digests_elsewhere(backends: list[str], device: str, dtype: torch.dtype) -> Any:
    if not backends:
        return {}
    command = [sys.executable, "-m", __name__, device, str(dtype).removeprefix("torch."), *backends]
    child = subprocess.run(command, capture_output=True, text=True, check=False)
    if child.returncode:
        raise OSError(f"A second Python process could not repeat the check:\n{child.stderr}")
    return json.loads(child.stdout.splitlines()[-1])


if __name__ == "__main__":
    _, where, kind, *names = sys.argv
    print(json.dumps({name: Trial(name, where, getattr(torch, kind)).digest() for name in names}))
