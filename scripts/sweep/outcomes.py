"""What became of one step, and of one model type."""

import dataclasses
import re
import traceback
from pathlib import Path

import attnpin

EXACT, REFUSED, WRONG, CRASHED = "exact", "refused", "wrong", "crashed"
STOCK_FAILS, NOT_BUILT, NOT_TRIED = "stock fails", "not built", "not tried"
VERDICTS = (EXACT, REFUSED, WRONG, CRASHED, STOCK_FAILS, NOT_BUILT)
FAULTS = (WRONG, CRASHED)
PACKAGE = Path(attnpin.__file__).parent


@dataclasses.dataclass
class Outcome:
    step: str
    verdict: str
    cause: str = ""
    frames: list[str] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Result:
    model_type: str
    kind: str
    verdict: str
    images: str | None = None  # the verdict on an image-text type's images
    # The steps that didn't pass, beginning with the one that decided the verdict.
    outcomes: list[Outcome] = dataclasses.field(default_factory=list)
    seconds: float = 0.0


def raised(step: str, verdict: str, error: BaseException) -> Outcome:
    message = " ".join(str(error).split())[:400]
    if verdict == REFUSED:
        return Outcome(step, verdict, message)
    frames = [
        re.sub(r".*/(site-packages|src|scripts)/", "", frame.filename)
        + f":{frame.lineno} {frame.name}"
        for frame in traceback.extract_tb(error.__traceback__)
        if "/torch/" not in frame.filename
    ]
    return Outcome(step, verdict, f"{type(error).__name__}: {message}", frames[-4:])


def is_refusal(error: BaseException) -> bool:
    """Whether attnpin raised this on purpose, and didn't just trip over something."""
    if isinstance(error, attnpin.InvarianceError | attnpin.BackendError):
        return True
    last = traceback.extract_tb(error.__traceback__)[-1]
    deliberate = PACKAGE in Path(last.filename).parents and (last.line or "").startswith("raise ")
    return isinstance(error, ValueError | TypeError) and deliberate
