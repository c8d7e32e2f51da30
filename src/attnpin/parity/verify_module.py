"""`verify` for a module of the user's own, which has no masks or caches that we know of."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from attnpin.dispatch.recording import record
from attnpin.parity.agreement import agreement
from attnpin.parity.batching import ALONE, Feed, Way, in_order, thread_count
from attnpin.parity.locating import first_difference
from attnpin.parity.stock import gap_from_stock
from attnpin.parity.verification import Verification

_PREFIXES = "without the later tokens"


def verify_module(module: nn.Module, inputs: Any) -> Verification:
    if not isinstance(inputs, Tensor) or inputs.ndim < 2 or 0 in inputs.shape[:2]:
        raise TypeError(
            f"model is a {type(module).__name__}, which holds no transformers model, so verify "
            "needs an example of its input: verify(model, inputs), with [batch, tokens, ...]."
        )
    rows = [*inputs, inputs[0].flip(0)]  # so that there are always several
    outputs = partial(in_order, _run, module, rows)
    expected = outputs(ALONE)
    ways = [Way("in one batch", _batch), Way("gradients on", _batch, gradients=True)]
    if inputs.is_cpu:
        ways += [Way(f"{n} thread{'s' * (n > 1)}", _batch, threads=n) for n in (1, 5)]
    checks = {way.name: agreement(expected, outputs(way)) for way in ways}
    failed = next((way for way in ways if not checks[way.name].exact), None)
    skipped, whole = {}, _each_token(module, inputs)
    if whole is None or inputs.shape[1] < 3 or not _is_causal(module, inputs, whole):
        skipped[_PREFIXES] = "the module isn't causal, or gives nothing for each token"
    else:
        # From 2, at which a result for each token can be told from one for the last.
        lengths = sorted({2, inputs.shape[1] // 2 + 1, inputs.shape[1] - 1})
        parts: list[Any] = [_each_token(module, inputs[:, :n]) for n in lengths]
        starts = [whole[:, :n] for n in lengths]
        checks[_PREFIXES] = agreement(torch.cat(starts, 1), torch.cat(parts, 1))
        if failed is None and not checks[_PREFIXES].exact:
            failed = Way(_PREFIXES, lambda rows: [Feed(torch.stack(rows)[:, :n]) for n in lengths])
    culprit = None
    if failed is not None:
        culprit = first_difference(module, rows, ALONE, failed, _run) or type(module).__name__
    first = next((m for m in module.modules() if m._parameters and not m._modules), module)
    stock = gap_from_stock(module, first, partial(outputs, ALONE))
    return Verification(checks, culprit, stock, skipped)


def _batch(rows: list[Tensor]) -> list[Feed]:
    return [Feed(torch.stack(rows))]


def _run(
    module: nn.Module, rows: list[Tensor], way: Way, receive: Callable[[Tensor, Tensor], None]
) -> None:
    """As `batching.run`. Each row's whole output is given as one entry, its first token's."""
    tokens_T = torch.cat(rows)
    places = torch.arange(len(tokens_T), device=tokens_T.device).split(len(rows[0]))
    with thread_count(way.threads), torch.set_grad_enabled(way.gradients):
        for places_BS, _ in way.feeds(list(places)):
            output = _first_tensor(module(tokens_T[places_BS]))
            if output is None or output.shape[:1] != places_BS.shape[:1]:
                raise TypeError(
                    f"This {type(module).__name__} returns no float tensor with a row for each of "
                    "its input's, so there is nothing to compare. Verify the part that does."
                )
            receive(places_BS, output.reshape(len(output), 1, -1))


def _first_tensor(output: Any) -> Tensor | None:
    if isinstance(output, Tensor):
        return output if output.is_floating_point() and output.ndim else None
    values = output.values() if isinstance(output, dict) else output
    found = map(_first_tensor, values if isinstance(output, (dict, tuple, list)) else ())
    return next((x for x in found if x is not None), None)


@torch.no_grad()
def _each_token(module: nn.Module, inputs: Tensor) -> Tensor | None:
    """The last result that has an entry for each token: some heads take the last token alone."""
    results: dict[nn.Module, Tensor | None] = {}

    def keep(inner: nn.Module, args: Any, output: Any) -> None:
        results.pop(inner, None)
        results[inner] = _first_tensor(output)

    handles = [inner.register_forward_hook(keep) for inner in module.modules()]
    try:
        module(inputs)
    finally:
        for handle in handles:
            handle.remove()
    found = (x for x in reversed(results.values()) if x is not None and x.ndim > 2)
    return next((x for x in found if x.shape[:2] == inputs.shape[:2]), None)


def _is_causal(module: nn.Module, inputs: Tensor, whole: Tensor) -> bool:
    """By what its attention says, or else by what another last token does."""
    changed = inputs.clone()
    changed[:, -1] = torch.where(inputs[:, -1] == inputs[:, 0], inputs[:, 1], inputs[:, 0])
    with record() as calls:
        after: Any = _each_token(module, changed)
    if calls and all(call.request.causal for call in calls):
        return True
    return not torch.equal(changed, inputs) and torch.equal(after[:, :-1], whole[:, :-1])
