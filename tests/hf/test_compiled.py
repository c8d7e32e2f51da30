"""Pinned models compile whole, and keep their bits or warn."""

import warnings

import pytest
import torch
import transformers
from support import models
from support.models import INVARIANT, alone, packed, padded, pinned, sequences, tiny, with_lora
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters

import attnpin
from attnpin.invariance import compilers

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:This model is pinned")]
ROWS = sequences(9, 5)
ONE_LAYER = {
    "gemma2": {"layer_types": ["sliding_attention"]},
    "gpt_oss": {"layer_types": ["sliding_attention"]},
    "deepseek_v3": {"first_k_dense_replace": 0},
    "llama": {},
    "gpt2": {},
}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    counters.clear()
    yield
    torch.compiler.reset()


def counted(model, backend="eager", **keywords):
    """Under default settings, where a graph break is tolerated and so has to be counted."""
    counter = CompileCounterWithBackend(backend)
    return torch.compile(model, backend=counter, **keywords), counter


def assert_whole(counter, graphs=1):
    assert (dict(counters["graph_break"]), counter.frame_count) == ({}, graphs)


@pytest.mark.parametrize("family", ONE_LAYER)
def test_a_padded_batch_is_one_graph_whatever_its_mask(family):
    model = pinned(family, num_hidden_layers=1, **ONE_LAYER[family])
    compiled, counter = counted(model)
    for batch in (padded(ROWS), padded(ROWS, "left"), padded(sequences(9, 9))):
        assert torch.equal(models.real_logits(compiled, batch), models.real_logits(model, batch))
    assert_whole(counter)


@pytest.mark.parametrize("policy", [INVARIANT, "sdpa_flash"], ids=["invariant", "sdpa"])
def test_a_packed_batch_is_one_graph_whatever_its_boundaries(policy):
    model = attnpin.pin(tiny("mistral", num_hidden_layers=1), policy)
    compiled, counter = counted(model)
    for rows in (ROWS, sequences(2, 7, 1, 4), sequences(14)):
        exact = {"atol": 0, "rtol": 0} if policy is INVARIANT else {}
        torch.testing.assert_close(compiled(**packed(rows)).logits[0], alone(model, rows), **exact)
    assert_whole(counter)


@pytest.mark.exhaustive
def test_boundaries_given_outright_and_no_mask_at_all():
    model = pinned(num_hidden_layers=1)
    compiled, counter = counted(model, fullgraph=True)
    for rows in (ROWS, ROWS[::-1]):
        ends = torch.tensor([0, len(rows[0]), 14])
        logits = compiled(torch.cat(rows)[None], cu_seq_lens_q=ends, cu_seq_lens_k=ends + 0).logits
        assert torch.equal(logits[0], alone(model, rows))
    assert torch.equal(compiled(ROWS[0][None], use_cache=False).logits[0], alone(model, ROWS[:1]))
    assert_whole(counter, graphs=2)


@pytest.mark.exhaustive
def test_twenty_lengths_compile_at_most_three_times():
    model = pinned(num_hidden_layers=1)
    compiled, counter = counted(model, "aot_eager")
    for length in range(3, 23):
        batch = padded(sequences(length, 2), "left")
        assert torch.equal(models.real_logits(compiled, batch), models.real_logits(model, batch))
    assert counter.frame_count <= 3
    assert not counters["graph_break"]


def test_decoding_into_a_static_cache_is_one_graph():
    counter = CompileCounterWithBackend("aot_eager")
    config = transformers.CompileConfig(fullgraph=True, backend=lambda *a: counter(*a), mode=None)
    config._compile_all_devices = True
    models.assert_sampling_equals_training(
        pinned(num_hidden_layers=1), cache_implementation="static", compile_config=config
    )
    assert_whole(counter)


@pytest.mark.exhaustive
@torch.no_grad()
def test_prefill_and_decoding_by_hand_with_a_static_cache():
    model, batch = pinned(num_hidden_layers=1), padded(ROWS, "left")
    compiled, counter = counted(model, fullgraph=True)
    cache = transformers.StaticCache(config=model.config, max_cache_len=12)
    ids, mask = batch["input_ids"], torch.nn.functional.pad(batch["attention_mask"], (0, 3))
    pieces = [piece.clone() for piece in ids.split([6, 1, 1, 1], 1)]
    logits = torch.cat([compiled(piece, mask, None, cache).logits for piece in pieces], 1)
    assert torch.equal(logits[batch["attention_mask"].bool()], alone(model, ROWS))
    assert_whole(counter, graphs=2)


@pytest.mark.exhaustive
def test_training_with_lora_a_loss_and_checkpointing():
    model = with_lora(pinned("gpt2", n_layer=1, use_cache=False)).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model.disable_input_require_grads()
    model.get_base_model().loss_type = "ForCausalLM"  # or GPT-2 logs a warning, breaking the graph
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    batch = padded(ROWS)
    found, expected = models.gradients(compiled, batch), models.gradients(model, batch)
    torch.testing.assert_close(list(found.values()), list(expected.values()))


@pytest.mark.exhaustive
def test_models_with_different_policies_trace_their_own_graphs():
    def operators(model):
        compiled, counter = counted(model)
        compiled(**padded(ROWS))
        return [str(node.target) for node in counter.graphs[0].graph.nodes]

    stock = tiny(num_hidden_layers=1)
    before = operators(stock)
    strict, lax = pinned(num_hidden_layers=1), attnpin.pin(tiny(num_hidden_layers=1), "native")
    assert any("attnpin.linear" in name for name in operators(strict))
    assert not any("attnpin.linear" in name for name in operators(lax))
    assert len(operators(stock)) == len(before)


@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        ("gemma2", torch.bfloat16),
        pytest.param("gpt_oss", torch.bfloat16, marks=pytest.mark.exhaustive),
    ],
)
@torch.no_grad()
def test_inductor_keeps_eager_bits_without_a_warning(family, dtype):
    model = pinned(family, dtype, num_hidden_layers=1, **ONE_LAYER[family])
    batch = padded(sequences(30, 21), "left")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*attnpin.compile")
        found = models.real_logits(attnpin.compile(model, fullgraph=True), batch)
    assert torch.equal(found, models.real_logits(model, batch))
    assert not torch._inductor.config.emulate_precision_casts


@pytest.mark.exhaustive
@torch.no_grad()
def test_plain_inductor_changes_bits_and_says_so():
    model, batch = pinned(dtype=torch.bfloat16, num_hidden_layers=1), padded(sequences(30, 21))
    with pytest.warns(UserWarning, match=r"Use attnpin\.compile"):
        found = models.real_logits(torch.compile(model), batch)
    assert not torch.equal(found, models.real_logits(model, batch))


@torch.no_grad()
def test_a_backend_that_generates_no_code_gets_no_warning():
    model = pinned(num_hidden_layers=1)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*attnpin.compile")
        found = torch.compile(model, backend="aot_eager")(ROWS[0][None]).logits[0]
    assert torch.equal(found, alone(model, ROWS[:1]))


def test_an_unsound_operator_is_refused_when_compiled_too():
    model = pinned(num_hidden_layers=1)
    model.model.layers[0].mlp.act_fn = torch.nn.Mish()
    with pytest.raises(Exception, match="calls mish"):  # Dynamo wraps it in an error of its own
        torch.compile(model, backend="eager", fullgraph=True)(**padded(ROWS))


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_layers_compiled_one_by_one_inside_an_eager_model(backend):
    model, batch = pinned("gemma2", torch.bfloat16), padded(ROWS)
    expected = models.real_logits(model, batch, use_cache=False)
    model.model.layers[0] = attnpin.compile(model.model.layers[0], backend=backend, fullgraph=True)
    found = models.real_logits(model, batch, use_cache=False)
    assert torch.equal(found, expected)
    found.sum().backward()
    assert counters["stats"]["unique_graphs"] == 1


@pytest.mark.exhaustive
@torch.no_grad()
def test_a_graph_break_in_the_middle_keeps_the_bits():
    model, batch = pinned("gemma2", num_hidden_layers=1, layer_types=None), padded(ROWS)
    expected = models.real_logits(model, batch)
    model.lm_head.register_forward_hook(lambda *_: torch._dynamo.graph_break())
    found = models.real_logits(torch.compile(model, backend="aot_eager"), batch)
    assert torch.equal(found, expected)


def test_an_exported_model_keeps_the_bits():
    model, batch = pinned(num_hidden_layers=1, use_cache=False), padded(ROWS, "left")
    exported = torch.export.export(model, (), padded(ROWS)).module()
    assert torch.equal(models.real_logits(exported, batch), models.real_logits(model, batch))


def test_options_that_would_change_bits_are_refused():
    model = pinned()
    with pytest.raises(ValueError, match="emulate_precision_casts"):
        attnpin.compile(model, options={"emulate_precision_casts": False})
    options = attnpin.compile(model, mode="reduce-overhead").get_compiler_config()
    assert options["triton.cudagraphs"]
    assert options["emulate_precision_casts"]


def test_an_inductor_too_old_to_keep_the_bits_is_refused(monkeypatch):
    monkeypatch.setattr(compilers, "INDUCTOR_CAN_BE_EXACT", False)
    with pytest.raises(attnpin.InvarianceError, match=r"Upgrade to torch 2\.13.*aot_eager"):
        attnpin.compile(pinned(num_hidden_layers=1))
