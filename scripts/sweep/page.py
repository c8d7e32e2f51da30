"""The manual's page of model types."""

import collections
import re
from collections.abc import Sequence

import torch
import transformers

from sweep.building import CAUSAL, IMAGE_TEXT
from sweep.judging import MARGIN
from sweep.outcomes import EXACT, FAULTS, REFUSED, STOCK_FAILS, VERDICTS, Outcome, Result

PAGE = """\
# Model types

What an invariant pin does with each causal and image-text model type of transformers {version},
on a CPU with torch {torch}. `make sweep` writes this page.

{counts}

| Verdict | Meaning |
|---|---|
| exact | Every step [below](#method) passes, apart from any noted beside the type. |
| refused | attnpin raises an error that names the cause. |
| wrong | Bits differ, or logits differ from stock's by more than rounding, and nothing is raised. |
| crashed | Some other error, which the stock model doesn't raise. |
| stock fails | The stock model itself fails the step at this size, so there is no verdict. |
| not built | The shrunk config gives no model. |

## Causal types

{causal}

## Image-text types

{image_text}

## Method

Each type's default config is shrunk to a width of 64, with one layer of each kind, several experts,
and windows, chunks and indexers of a few tokens. Weights are random and float32. A checkpoint's
config may switch on code that the default doesn't, so run `attnpin.verify` on your own model.

- Equal bits: rows alone against left and right padding, holes (padding between real tokens), packed
  documents, `score` and `generate`; and `rollout` against `score` on padded rows.
- With images: the same but for holes and packing, on rows with none, one or two images, whose sizes
  differ where the model allows. They are "not tried" where the sweep can't make the model's inputs.
- Against the stock model with eager attention: logits may differ by {margin} times as much as
  they do when each stock weight changes in its last bit.
- Under `pin(model, "native")`, holes and packing must be within that bound too, or be refused.

```sh
make sweep                                     # every type; exits with 1 if any is wrong or crashed
.venv/bin/python scripts/sweep qwen3_vl gpt2   # these types, with each step that doesn't pass
.venv/bin/python scripts/sweep --again wrong   # those that were wrong last time
```
"""


def markdown(results: Sequence[Result]) -> str:
    kinds = {kind: [r for r in results if r.kind == kind] for kind in (CAUSAL, IMAGE_TEXT)}
    counts = [
        [kind, *(str(sum(r.verdict == verdict for r in own)) for verdict in VERDICTS)]
        for kind, own in kinds.items()
    ]
    return PAGE.format(
        version=transformers.__version__,
        torch=torch.__version__.partition("+")[0],
        counts=_table(["Types", *VERDICTS], counts),
        causal=_groups(kinds[CAUSAL]),
        image_text=_groups(kinds[IMAGE_TEXT]),
        margin=MARGIN,
    )


def _table(header: list[str], rows: list[list[str]]) -> str:
    first, *rest = ("| " + " | ".join(row) + " |" for row in (header, *rows))
    return "\n".join([first, "|---" * len(header) + "|", *rest])


def _groups(results: Sequence[Result]) -> str:
    groups = collections.defaultdict(list)
    for result in results:
        groups[result.verdict, _note(result)].append(f"`{result.model_type}`")
    order = sorted(groups, key=lambda key: (VERDICTS.index(key[0]), -len(groups[key]), key[1]))
    return _table(["Verdict", "Note", "Types"], [[*key, ", ".join(groups[key])] for key in order])


def _note(result: Result) -> str:
    if result.verdict != EXACT:
        first = result.outcomes[0]
        if first.verdict in FAULTS:
            return first.step
        if (first.verdict, first.step) == (STOCK_FAILS, "forward"):
            return "gives no usable logits for text alone"
        return _gist(first) if first.step in ("build", "pin", "forward") else _with_step(first)
    notes = ["with images"] if result.images == EXACT else []
    for outcome in result.outcomes:
        if outcome.step.startswith("images"):
            why = f": {_gist(outcome)}" if outcome.verdict == REFUSED else ""
            notes.append(f"images {outcome.verdict}{why}")
        elif not outcome.step.startswith("native"):
            notes.append(f"{outcome.step.partition(' by ')[0]} {outcome.verdict}")
    return "; ".join(dict.fromkeys(notes))


def _with_step(outcome: Outcome) -> str:
    return f"{outcome.step}: {_gist(outcome)}"


def _gist(outcome: Outcome) -> str:
    """A message's first clause, less the names and numbers that set like causes apart."""
    text = re.sub(r"^\w+Error: ", "", outcome.cause)
    text = re.sub(r"^([\w.]+ \(\w+\)|The model \(\w+\)|[A-Za-z]\w*[A-Z][\w.]*(\(\))?) ", "", text)
    text = re.sub(r"\bcalls (\w+)\(.*", r"calls `\1`", text)
    text = re.sub(r" by \d\.\de[-+]\d+.*| but it was not found.*| <class .*", "", text)
    return re.split(r"[.,:;] |\.$", text)[0].replace("|", r"\|")
