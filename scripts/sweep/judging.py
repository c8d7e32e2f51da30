"""Judge one model: exact, refused, wrong or crashed."""

import copy
import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn

import attnpin
from sweep.building import IMAGE_TEXT, build
from sweep.outcomes import (
    CRASHED,
    EXACT,
    FAULTS,
    NOT_BUILT,
    NOT_TRIED,
    REFUSED,
    STOCK_FAILS,
    WRONG,
    Outcome,
    Result,
    is_refusal,
    raised,
)
from sweep.steps import LENGTHS, Images, Pair, Text

Pin = Callable[[nn.Module, attnpin.Policy | str], nn.Module]
INVARIANT = attnpin.Policy(invariant=True)
EPSILON = torch.finfo(torch.float32).eps
# Rounding may move a logit this many times as far as a change in each weight's last bit does.
MARGIN = 16
# With a looser bound than this share of the largest logit, a fault could pass for rounding.
LOOSEST = 2e-3
# A type may refuse these and still be exact.
OPTIONAL = ("holes", "packing", "native", "images")
BY_POSITIONS = functools.partial(Text.packing, positions=True)
BY_LENGTHS = functools.partial(Text.packing, lengths=True)
BY_BOTH = functools.partial(Text.packing, positions=True, lengths=True)


def judge_type(model_type: str, kind: str) -> Result:
    try:
        stock = build(model_type, kind)
    except Exception as error:
        return Result(model_type, kind, NOT_BUILT, outcomes=[raised("build", NOT_BUILT, error)])
    return judge(stock, model_type, kind)


@torch.no_grad()
def judge(stock: nn.Module, model_type: str, kind: str, pin: Pin = attnpin.pin) -> Result:
    """Run every step on pinned copies of `stock`."""
    nudged = _nudged(stock)
    try:
        text = Text(stock)
        if len(text.alone) != sum(LENGTHS):
            raise ValueError("The model doesn't give logits for each token of its input.")
        bound = _rounding_bound(text.alone, Text(nudged).alone)
    except Exception as error:
        outcome = raised("forward", STOCK_FAILS, error)
        return Result(model_type, kind, STOCK_FAILS, outcomes=[outcome])

    pinned = functools.cache(lambda policy: pin(copy.deepcopy(stock), policy))
    outcomes = _invariant_text(lambda: pinned(INVARIANT), text, bound)
    images = None
    if kind == IMAGE_TEXT and not any(o.step in ("pin", "forward") for o in outcomes):
        found = _invariant_images(pinned(INVARIANT), stock, nudged)
        images = min(found, key=_rank).verdict if found else EXACT
        outcomes += found
    outcomes += _native_text(lambda: pinned("native"), text, bound)

    outcomes.sort(key=_rank)
    decisive = [o for o in outcomes if o.verdict in FAULTS or not o.step.startswith(OPTIONAL)]
    return Result(model_type, kind, decisive[0].verdict if decisive else EXACT, images, outcomes)


def _rank(outcome: Outcome) -> tuple[bool, bool, bool]:
    optional = outcome.step.startswith(OPTIONAL)
    return outcome.verdict not in FAULTS, optional, outcome.verdict != WRONG


def _invariant_text(pinned: Callable[[], nn.Module], stock: Text, bound: float) -> list[Outcome]:
    try:
        ours = Text(pinned())
    except Exception as error:
        return [raised("pin", REFUSED if is_refusal(error) else CRASHED, error)]
    first = _step("forward", lambda: (ours.alone, stock.alone), bound)
    if first:
        return first
    return [
        *_shared_step("right padding", lambda text: text.padding("right"), ours, stock),
        *_shared_step("left padding", lambda text: text.padding("left"), ours, stock),
        *_shared_step("holes", lambda text: text.padding("inside"), ours, stock),
        *_shared_step("packing by position_ids", BY_POSITIONS, ours, stock),
        *_shared_step("packing by cu_seq_lens", BY_LENGTHS, ours, stock),
        *_step("score", lambda: ours.score("right")),
        *_generation("", ours, stock, bound),
    ]


def _invariant_images(pinned: nn.Module, model: nn.Module, nudged: nn.Module) -> list[Outcome]:
    ours, stock = Images(pinned, model), Images(model, model)
    try:
        bound = _rounding_bound(stock.alone, Images(nudged, model).alone)
        inputs = stock.singles[0]
        darker = model(**inputs | {"pixel_values": inputs["pixel_values"] / 2}).logits[0]
        if (darker - stock.alone[: len(darker)]).abs().max() <= bound:
            raise ValueError("The pixels make no difference to the logits.")
    except Exception as error:
        return [raised("images", NOT_TRIED, error)]
    return _step("images: forward", lambda: (ours.alone, stock.alone), bound) or [
        *_shared_step("images: batch", Images.batched, ours, stock),
        *_step("images: score", ours.score),
        *_generation("images: ", ours, stock, bound),
    ]


def _native_text(pinned: Callable[[], nn.Module], stock: Text, bound: float) -> list[Outcome]:
    ours = functools.cache(lambda: Text(pinned()))
    return _step("native: forward", lambda: (ours().alone, stock.alone), bound) or [
        # This pin leaves positions to the caller, so holes go through `score`, which fills them in.
        *_step("native: holes", lambda: ours().score("inside"), 2 * bound),
        *_shared_step("native: packing by position_ids", BY_POSITIONS, ours(), stock, bound),
        *_shared_step("native: packing by cu_seq_lens", BY_BOTH, ours(), stock, bound),
    ]


def _generation(
    prefix: str, ours: Text | Images, stock: Text | Images, bound: float
) -> list[Outcome]:
    """`generate` is the model's own, so may fail as stock's does. `rollout` must never differ."""
    outcomes = _step(f"{prefix}generate", ours.generate) + _step(f"{prefix}rollout", ours.rollout)
    if not any(outcome.verdict in FAULTS for outcome in outcomes):
        return outcomes
    for failure in _step("", stock.generate, bound):
        for outcome in outcomes:
            excusable = outcome.step.endswith("generate") or outcome.verdict == CRASHED
            if excusable and outcome.verdict == failure.verdict:
                outcome.verdict = STOCK_FAILS
    return outcomes


def _shared_step(
    name: str, run: Callable, ours: Text | Images, stock: Text | Images, bound: float = 0.0
) -> list[Outcome]:
    """A crash isn't ours if the stock model crashes too. A silent difference always is."""
    outcomes = _step(name, lambda: run(ours), bound)
    if outcomes and outcomes[0].verdict == CRASHED:
        try:
            run(stock)
        except Exception as error:
            return [raised(name, STOCK_FAILS, error)]
    return outcomes


def _step(name: str, run: Callable[[], Pair], bound: float = 0.0) -> list[Outcome]:
    """Nothing if the step passes, which without a bound takes equal bits."""
    try:
        found, expected = run()
    except Exception as error:
        return [raised(name, REFUSED if is_refusal(error) else CRASHED, error)]
    if found.shape != expected.shape:
        return [Outcome(name, WRONG, f"shape {list(found.shape)}, not {list(expected.shape)}")]
    if not (found.isfinite().all() and expected.isfinite().all()):
        return [Outcome(name, WRONG, "not finite")]
    gap = float((found - expected).abs().max())
    if gap <= bound if bound else torch.equal(found, expected):
        return []
    allowed = f", where rounding explains {bound:.1e}" if bound else ""
    return [Outcome(name, WRONG, f"differs by {gap:.1e}{allowed}")]


def _nudged(stock: nn.Module) -> nn.Module:
    """A copy whose weights differ in about their last bit."""
    model, generator = copy.deepcopy(stock), torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.add_(parameter * torch.randn(parameter.shape, generator=generator) * EPSILON)
    return model


def _rounding_bound(logits: Tensor, nudged: Tensor) -> float:
    largest = float(logits.abs().max())
    bound = MARGIN * max(float((logits - nudged).abs().max()), EPSILON * largest)
    if not 0 < bound <= LOOSEST * largest < float("inf"):
        raise ValueError(f"Logits up to {largest:.1e} leave {bound:.1e} to rounding.")
    return bound
