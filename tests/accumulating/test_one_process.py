"""Inside the block, gradients follow the set of documents and nothing else."""

import pytest
import torch
from support.hybrids import HYBRIDS, KINDS
from support.models import FAMILIES, INVARIANT, assert_same_tensors, padded, threads
from support.steps import DOCUMENTS, assert_near, from_logits, gradients, trainable

import attnpin

REVERSED = DOCUMENTS[::-1]
USUAL = ("qwen3", "gpt2", "gpt_oss", *KINDS)


def assert_follows_only_documents(model, **keywords):
    expected = gradients(model, [DOCUMENTS], **keywords)
    for batches, more in (
        ([REVERSED[:2], REVERSED[2:]], {"side": "left"}),
        ([[x] for x in DOCUMENTS], {"loss": from_logits}),
        ([REVERSED], {"loss": from_logits, "layout": "packed"}),
        ([DOCUMENTS[:2], DOCUMENTS[2:]], {"loss": from_logits, "layout": "left"}),
        ([DOCUMENTS[1:], DOCUMENTS[:1]], {"loss": from_logits, "layout": "holes"}),
    ):
        with threads(len(batches) % 3 + 1):
            assert_same_tensors(expected, gradients(model, batches, **keywords, **more))
    return expected


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(name, marks=() if name in USUAL else pytest.mark.exhaustive)
        for name in (*FAMILIES, *HYBRIDS)
    ],
)
def test_no_batching_changes_a_bit(family):
    model = trainable(family)
    exact = assert_follows_only_documents(model)
    assert_near(exact, gradients(model, [DOCUMENTS], block=False))


@pytest.mark.parametrize(
    "model_type", ["gemma4_unified", pytest.param("deepseek_v32", marks=pytest.mark.exhaustive)]
)
@pytest.mark.slow
def test_nor_under_a_dense_mask_that_the_model_makes(model_type):
    from sweep.building import build

    model = attnpin.pin(build(model_type, "causal"), INVARIANT)
    documents = [x[:70] % 40 + 3 for x in DOCUMENTS[:3]]
    expected = gradients(model, [documents])
    assert_same_tensors(expected, gradients(model, [documents[:0:-1], documents[:1]]))
    assert_same_tensors(expected, gradients(model, [documents], from_logits, layout="left"))
    assert_near(expected, gradients(model, [documents], block=False), 1e-4)
    outside = attnpin.score(model, **padded(documents))
    with attnpin.accumulating(model):
        assert torch.equal(attnpin.score(model, **padded(documents)), outside)


def test_without_the_block_it_does():
    with pytest.raises(AssertionError):
        assert_follows_only_documents(trainable(), block=False)


@pytest.mark.parametrize(
    ("settings", "autocast"),
    [
        ({"tie_word_embeddings": True, "attention_bias": True, "checkpoint": True}, True),
        ({"lora": True, "dtype": torch.bfloat16, "checkpoint": False}, False),
        *(
            pytest.param(settings, autocast, marks=pytest.mark.exhaustive)
            for settings, autocast in (
                ({"lora": {"target_modules": ["embed_tokens", "lm_head", "q_proj"]}}, False),
                ({"lora": True, "checkpoint": True}, True),
                ({"dtype": torch.float16}, False),
                ({"family": "qwen3_moe", "checkpoint": True}, True),
                ({"family": "gpt_oss", "dtype": torch.bfloat16, "checkpoint": False}, False),
                ({"family": "qwen3_next", "dtype": torch.bfloat16, "checkpoint": False}, False),
                ({"family": "nemotron_h", "checkpoint": True}, True),
            )
        ),
    ],
)
def test_with_adapters_checkpoints_and_narrow_dtypes(settings, autocast):
    model = trainable(**settings)
    exact = assert_follows_only_documents(model, autocast=autocast)
    is_narrow = autocast or "dtype" in settings
    usual = gradients(model, [DOCUMENTS], block=False, autocast=autocast)
    assert_near(exact, usual, 3e-2 if is_narrow else 2e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_gradients_are_as_close_to_float64s_as_without(dtype):
    model, batches = trainable("qwen3", dtype), [DOCUMENTS[:2], DOCUMENTS[2:]]
    stock = trainable("qwen3", dtype, pin=False).double()
    true = gradients(stock, batches, from_logits, block=False)

    def error(block):
        found = gradients(model, batches, block=block)
        return sum(((found[name] - x).norm() / x.norm()) for name, x in true.items())

    assert error(True) <= 1.05 * error(False)
