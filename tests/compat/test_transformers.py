"""transformers' private names still mean what we assume, and a rename fails loudly."""

import pytest
import torch
from support.models import INVARIANT, padded, pinned, sequences, tiny
from sweep.building import build
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils

import attnpin
from attnpin.compat import transformers as internals
from attnpin.hf import configs, layers, masks

BATCH = padded(sequences(9, 5))


def test_a_config_keeps_its_implementations_where_we_write_them():
    config = tiny("qwen3_moe").config
    vars(config).update({internals.ATTENTION_FIELD: "ours", internals.EXPERTS_FIELD: "too"})
    assert (internals.attention_name(config), internals.experts_name(config)) == ("ours", "too")


@pytest.mark.parametrize("field", ["ATTENTION_FIELD", "EXPERTS_FIELD"])
def test_a_renamed_field_of_the_config_is_an_error(field, monkeypatch):
    model = tiny("qwen3_moe")
    monkeypatch.setattr(configs, field, "_no_longer_read")
    with pytest.raises(ImportError, match="where a config keeps its implementations"):
        attnpin.pin(model, INVARIANT)
    with attnpin.record() as calls:
        model(**BATCH)
    assert calls == []


def test_a_renamed_rope_type_is_an_error():
    model = tiny()
    rotary = model.model.rotary_emb
    assert internals.rope_types(rotary) == ["default"]
    rotary.kind = vars(rotary).pop("rope_type")
    with pytest.raises(ImportError, match="rope_type"):
        attnpin.pin(model, INVARIANT)


def test_a_renamed_checkpointing_function_is_an_error():
    model = pinned()
    model.gradient_checkpointing_enable()
    model(**BATCH)
    del model.model.layers[0]._gradient_checkpointing_func
    with pytest.raises(ImportError, match="checkpointing function"):
        model(**BATCH)


def test_a_renamed_slot_of_accelerates_is_an_error():
    from accelerate.hooks import ModelHook, add_hook_to_module

    model = tiny()
    add_hook_to_module(model.lm_head, ModelHook())
    internals.check_wrapping(model.lm_head)
    del model.lm_head._old_forward
    with pytest.raises(ImportError, match="accelerate"):
        attnpin.pin(model, INVARIANT)


def test_experts_have_the_methods_that_we_call():
    experts = tiny("qwen3_moe").model.layers[0].mlp.experts
    rows = torch.randn(3, 80)
    expected = torch.nn.functional.silu(rows[:, :40]) * rows[:, 40:]
    assert torch.equal(internals.apply_gate(experts, rows), expected)


def test_mask_functions_are_built_as_we_read_them():
    window = masking_utils.sliding_window_causal_mask_function(4)
    overlay, causal = internals.mask_parts(window)["mask_functions"]
    assert (window.__name__, causal) == ("and_mask", masking_utils.causal_mask_function)
    assert internals.mask_parts(overlay) == {"sliding_window": 4}


def test_a_two_sided_window_is_not_taken_for_causal_when_its_option_is_renamed(monkeypatch):
    model = tiny("gemma3_text", is_causal=False)
    expected = model(**BATCH).logits[0]
    name = attnpin.pin(model, "native").config._attn_implementation
    ours = AttentionMaskInterface()[name]

    def renaming(allow_is_bidirectional_skip, **options):
        return ours(may_skip=allow_is_bidirectional_skip, **options)

    monkeypatch.setitem(AttentionMaskInterface._global_mapping, name, renaming)
    assert "may_skip" not in masks._OPTIONS
    torch.testing.assert_close(model(**BATCH).logits[0], expected, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("kind", "allowance"),
    [
        ("deepseek_v32", "indexer"),
        ("llama4_text", "every expert"),
        ("qwen3_vl", "interpolated positions"),
    ],
)
def test_special_layers_are_still_recognised(kind, allowance):
    assert set(map(layers.allowance_for, build(kind).modules())) == {None, allowance}


def rename_softcap(model, monkeypatch, to):
    name = model.config._attn_implementation
    ours = AttentionInterface()[name]

    def renaming(*args, softcap, **keywords):
        return ours(*args, **keywords, **({to: softcap} if to else {}))

    monkeypatch.setitem(AttentionInterface._global_mapping, name, renaming)


def test_an_unknown_keyword_of_the_models_is_refused(monkeypatch):
    model = pinned("gemma2")
    rename_softcap(model, monkeypatch, "logit_cap")
    with pytest.raises(attnpin.BackendError, match="Gemma2Attention passes `logit_cap`"):
        model(**BATCH)


def test_an_unknown_keyword_of_the_callers_is_ignored_as_by_stock():
    model = pinned()
    assert torch.equal(model(**BATCH, length=torch.ones(2)).logits, model(**BATCH).logits)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_verify_fails_a_model_that_is_exact_but_wrong(dtype, monkeypatch):
    model = pinned("gemma2", dtype, initializer_range=0.2)
    assert attnpin.verify(model).ok
    rename_softcap(model, monkeypatch, None)
    result = attnpin.verify(model)
    assert (result.exact, result.stock.ok, result.ok) == (True, False, False)
    assert "more than rounding" in str(result)
