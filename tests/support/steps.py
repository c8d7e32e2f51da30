"""One step's documents, fed to a model in different ways."""

import contextlib

import torch
from support.hybrids import HYBRIDS, hybrid
from support.models import INVARIANT, packed, padded, sequences, tiny, with_lora

import attnpin

# The first is longer than a run of tokens.
DOCUMENTS = sequences(270, 7, 33, 2, 18)
COUNT = sum(map(len, DOCUMENTS))


def trainable(
    family="llama", dtype=torch.float32, lora=False, checkpoint=None, pin=True, **changes
):
    """`checkpoint` says whether it is reentrant."""
    if family != "gpt_oss":
        changes = {"max_position_embeddings": 512, **changes}
    model = (hybrid if family in HYBRIDS else tiny)(family, dtype, **changes)
    model.config.use_cache = False
    if checkpoint is not None:
        model.gradient_checkpointing_enable({"use_reentrant": checkpoint})
    model = with_lora(model, **(lora if isinstance(lora, dict) else {})) if lora else model
    return (attnpin.pin(model, INVARIANT) if pin else model).train()


def _weighed(logprobs, tokens):
    """Each token has a weight of its own, as an advantage gives it."""
    return (logprobs * (tokens % 7 - 2.5)).sum() / COUNT


def scored(model, documents, side="right"):
    nothing = torch.zeros(0, 1, dtype=torch.long)
    batch = padded(documents, side) if documents else {"input_ids": nothing}
    return _weighed(attnpin.score(model, **batch), batch["input_ids"])


def from_logits(model, documents, layout="right"):
    """`layout` is a side to pad, "holes" or "packed"."""
    if layout == "packed":
        batch = packed(documents)
        real = torch.ones_like(batch["input_ids"])
    else:
        batch = padded(documents, "left" if layout == "left" else "right")
        if layout == "holes":
            batch = {k: torch.cat([x[:, :1], 0 * x[:, :2], x[:, 1:]], 1) for k, x in batch.items()}
        real = batch["attention_mask"]
    logits = model(**batch).logits[real.bool()]
    tokens = torch.cat([document.roll(-1) for document in documents])
    follows = torch.cat([torch.arange(len(document)) + 1 < len(document) for document in documents])
    if logits.dtype == torch.float64:
        return _weighed(logits.log_softmax(1).gather(1, tokens[:, None])[:, 0] * follows, tokens)
    return _weighed(attnpin.logprobs(logits, tokens) * follows, tokens)


def gradients(model, batches, loss=scored, block=True, autocast=False, **keywords):
    """By name, and whole."""
    model.zero_grad()
    with attnpin.accumulating(model) if block else contextlib.nullcontext():
        for batch in batches:
            with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
                value = loss(model, batch, **keywords)
            value.backward()
    found = {name.removeprefix("module."): x.grad for name, x in model.named_parameters()}
    whole = {k: x.full_tensor() if hasattr(x, "full_tensor") else x for k, x in found.items()}
    return {name: x.clone() for name, x in whole.items() if x is not None}


def assert_near(found, expected, tolerance=2e-5):
    assert found.keys() == expected.keys()
    floor = 1e-2 * max(x.abs().max() for x in expected.values())
    for name, x in expected.items():
        assert (found[name] - x).abs().max() <= tolerance * max(x.abs().max(), floor), name
