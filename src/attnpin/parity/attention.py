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
from torch.nn.functional import pad

from attnpin.backends.registry import BACKENDS
from attnpin.dispatch.api import attention, explain
from attnpin.parity.agreement import agreement
from attnpin.parity.batching import thread_count
from attnpin.records.errors import BackendError
from attnpin.records.policy import Policy

TOKENS, HEADS, KV_HEADS, WIDTH = 601, 4, 2, 64  # several tiles, the last one ragged
PADDING, PAGE_SIZE = 37, 256

SAME, DIFFERS, UNSUPPORTED, NOT_TRIED = "same", "differs", "unsupported", "not tried"
PROCESS = "another process"


class Trial:
    """One sequence through one backend. Each method gives pairs of tensors that must be equal."""

    def __init__(self, backend: str, device: str, dtype: torch.dtype) -> None:
        generator = torch.Generator().manual_seed(0)
        # Whole numbers, scaled: a float generator's bits vary with the instruction set.
        self.q, self.k, self.v = (
            (torch.randint(-4000, 4000, (1, TOKENS, heads, WIDTH), generator=generator) / 2047)
            .to(dtype)
            .to(device)
            for heads in (HEADS, KV_HEADS, KV_HEADS)
        )
        self.inputs = (self.q, self.k, self.v)
        strict = Policy(backend, invariant=True)
        self.promised = explain(*self.inputs, causal=True, policy=strict).backend is not None
        self.backend, policy = backend, strict if self.promised else _lax(backend)
        self.attend = partial(attention, causal=True, policy=policy)
        self.alone = self.attend(*self.inputs)

    def batch(self) -> Iterator[tuple[Tensor, Tensor]]:
        crowd = [torch.cat([x.flip(1), x, x.roll(5, 1)]) for x in self.inputs]
        yield self.attend(*crowd)[1:2], self.alone

    def padding(self) -> Iterator[tuple[Tensor, Tensor]]:
        for sides in ((PADDING, 0), (0, PADDING)):
            real = pad(torch.ones(1, TOKENS, dtype=torch.bool, device=self.q.device), sides)
            out = self.attend(*(_padded(x, *sides) for x in self.inputs), key_mask=real)
            yield out[real][None], self.alone

    def packing(self) -> Iterator[tuple[Tensor, Tensor]]:
        rows = [_padded(x, PADDING, 0)[0] for x in self.inputs]
        out = self.attend(*rows, cu_seqlens_q=self._integers(0, PADDING, PADDING + TOKENS))
        yield out[None, PADDING:], self.alone

    def decoding(self) -> Iterator[tuple[Tensor, Tensor]]:
        for end in (70, 300, TOKENS):
            yield self._rows(end - 1, end)

    def chunks(self) -> Iterator[tuple[Tensor, Tensor]]:
        for start, end in ((0, 45), (45, 333), (333, TOKENS)):
            yield self._rows(start, end)

    def caches(self) -> Iterator[tuple[Tensor, Tensor]]:
        q, used = self.q[:, -2:], self._integers(TOKENS)
        k, v = (_padded(x, 0, 3 * PAGE_SIZE - TOKENS) for x in (self.k, self.v))
        yield self.attend(q, k, v, kv_lens=used), self.alone[:, -2:]
        k, v = (x[0].unflatten(0, (3, PAGE_SIZE)).flip(0) for x in (k, v))
        table = self._integers(2, 1, 0)[None]
        yield self.attend(q, k, v, kv_lens=used, block_table=table), self.alone[:, -2:]

    def strides(self) -> Iterator[tuple[Tensor, Tensor]]:
        heads_first = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in self.inputs]
        yield self.attend(*heads_first), self.alone
        yield self.attend(*(pad(x, (1, 0))[..., 1:] for x in self.inputs)), self.alone

    def threads(self) -> Iterator[tuple[Tensor, Tensor]]:
        for count in (1, 5):
            with thread_count(count):
                out = self.attend(*self.inputs)
            yield out, self.alone

    def gradient_mode(self) -> Iterator[tuple[Tensor, Tensor]]:
        with torch.enable_grad():
            out = self.attend(*(x.clone().requires_grad_() for x in self.inputs))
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
            return torch.autograd.grad(self.attend(*leaves), leaves, self.q)

    def _rows(self, start: int, end: int) -> tuple[Tensor, Tensor]:
        out = self.attend(self.q[:, start:end], self.k[:, :end], self.v[:, :end])
        return out, self.alone[:, start:end]

    def _integers(self, *values: int) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.q.device)


LINES: dict[str, Callable[[Trial], Iterable[tuple[Tensor, Tensor]]]] = {
    "batch size and neighbours": Trial.batch,
    "left or right padding": Trial.padding,
    "packing": Trial.packing,
    "decoding": Trial.decoding,
    "chunked prefill": Trial.chunks,
    "kind of cache": Trial.caches,
    "strides and alignment": Trial.strides,
    "gradient mode": Trial.gradient_mode,
    "gradients at any thread count": Trial.gradients,
    "thread count": Trial.threads,
    "compilation": Trial.compilation,
}
# The lines for which flex compiles another kernel.
_RECOMPILING = (Trial.batch, Trial.decoding, Trial.threads, Trial.compilation)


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
            if pairs not in _RECOMPILING or time.monotonic() < deadline:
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


def _padded(x: Tensor, before: int, after: int) -> Tensor:
    return pad(x, (0, 0, 0, 0, before, after), value=1.0)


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
