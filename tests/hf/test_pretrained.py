"""The main job, on real weights."""

import functools
import os

import pytest
import torch
import transformers
from support import models
from support.models import INVARIANT, SMOLLM2

import attnpin

pytestmark = [pytest.mark.slow, pytest.mark.hub]

PROMPTS = ["The capital of France is", "Hi", "Write a short poem about the sea, in rhyme."]
STEPS = 5


def load(name, dtype, **changes):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype, **changes)


@functools.cache
def prompts(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return [torch.tensor(tokenizer(text)["input_ids"]) for text in PROMPTS]


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(SMOLLM2, torch.float32), (SMOLLM2, torch.bfloat16), ("distilbert/distilgpt2", torch.float32)],
)
def test_sampling_and_training_give_the_same_logits(name, dtype):
    model = attnpin.pin(load(name, dtype), INVARIANT)
    rows, expected = models.sample(model, prompts(name), STEPS)
    for count in (1, 2, 5):
        with models.threads(count):
            assert torch.equal(models.sample(model, prompts(name), STEPS)[1], expected)
            trained = models.rescore(model, rows, STEPS)
            assert trained.requires_grad
            assert torch.equal(trained.float(), expected)
            for row, logits in zip(rows, expected, strict=True):
                assert torch.equal(models.alone(model, [row])[-STEPS - 1 : -1].float(), logits)
    attnpin.unpin(model)
    if dtype == torch.float32:
        torch.testing.assert_close(models.rescore(model, rows, STEPS), expected, atol=1e-3, rtol=0)
    rows, sampled = models.sample(model, prompts(name), STEPS)
    assert not torch.equal(models.rescore(model, rows, STEPS).float(), sampled)


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_compiled_training_pass_equals_eager_sampling(dtype):
    """On the first two layers, or with ATTNPIN_TEST_FULL_DEPTH=1 on all thirty."""
    torch.compiler.reset()
    depth = {} if os.environ.get("ATTNPIN_TEST_FULL_DEPTH") else {"num_hidden_layers": 2}
    model = attnpin.pin(load(SMOLLM2, dtype, **depth), INVARIANT)
    rows, sampled = models.sample(model, prompts(SMOLLM2), STEPS)
    trained = models.rescore(attnpin.compile(model.train(), fullgraph=True), rows, STEPS)
    assert torch.equal(trained.float(), sampled)
    if dtype != torch.float32:
        return  # compiling the backward pass doubles the time, and float32 tests it more finely

    weight = model.model.layers[0].self_attn.q_proj.weight
    found, expected = (
        torch.autograd.grad(logits.float().logsumexp(-1).sum(), weight)[0].float()
        for logits in (trained, models.rescore(model, rows, STEPS))
    )
    assert (found - expected).norm() <= 30 * torch.finfo(dtype).eps * expected.norm()
