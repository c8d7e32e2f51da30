"""A whole Megatron model in one process: its bits, and what it refuses."""

import dataclasses
import re

import pytest
import torch
from support.megatron_runs import FAMILIES, Engine, batch_of, mesh, ours, source, stock
from support.models import INVARIANT, VOCABULARY, alone, sequences, tiny
from torch import distributed, nn

import attnpin
from attnpin import InvarianceError
from attnpin.engine.sending import send_update
from attnpin.integrations.megatron import (
    add_lora,
    from_transformers,
    invariant_spec,
    load_transformers,
)

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

ROWS = sequences(13, 40, 2)
IDS = ROWS[0][None]


@pytest.fixture(scope="module", autouse=True)
def one_rank():
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    with mesh():
        yield
    distributed.destroy_process_group()


@pytest.fixture(scope="module")
def hf():
    return source("qwen3", num_hidden_layers=1)


@pytest.fixture
def model(hf):
    return ours(hf)[0]


def gpt(config, spec=None, vocab_size=VOCABULARY, **keywords):
    from megatron.core.models.gpt import GPTModel

    keywords = {"position_embedding_type": "rope"} | keywords
    return GPTModel(config, spec or invariant_spec(config), vocab_size, 128, **keywords)


def real_logits(model, packed):
    keywords, laid_out = batch_of(model, ROWS, packed)
    return model(**keywords)[laid_out(ROWS) >= 0]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_are_the_pinned_transformers_models(family, dtype):
    hf = source(family, dtype, num_hidden_layers=2)
    (model,), expected = ours(hf), alone(attnpin.pin(hf, INVARIANT), ROWS)
    assert torch.equal(real_logits(model, packed=False), expected)
    assert torch.equal(real_logits(model, packed=True), expected)


@pytest.mark.parametrize("family", ["llama", "mixed"])
def test_stock_megatron_agrees_only_within_rounding(family):
    hf = source(family, num_hidden_layers=2)
    found, expected = (real_logits(build(hf)[0], packed=False) for build in (ours, stock))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert (found == expected).float().mean() < 0.5


def test_megatrons_own_rotary_frequencies_are_transformers(model):
    rotary = FAMILIES["llama"][1]["rope_parameters"] | {"original_max_position_embeddings": 8192}
    hf = tiny(head_dim=24, rope_parameters=rotary | {"rope_theta": 5e5})
    own = gpt(model.config, rotary_base=500000, rope_scaling=True).rotary_pos_emb.inv_freq
    assert torch.equal(own, hf.model.rotary_emb.inv_freq)


def test_bfloat16_gradients_are_as_near_the_truth_as_stocks():
    def gradient(build, dtype):
        (model,) = build(source("qwen3", "bfloat16", num_hidden_layers=2).to(dtype))
        model(IDS, None, None, labels=IDS.roll(-1)).mean().backward()
        return torch.cat([x.grad.float().flatten() for x in model.parameters()])

    truth = gradient(stock, torch.float32)
    errors = [(gradient(build, torch.bfloat16) - truth).norm() for build in (ours, stock)]
    assert errors[0] < 1.5 * errors[1]


def test_a_padded_vocabulary_has_no_probability(hf, model):
    padded = gpt(model.config, invariant_spec(model.config, vocab_size=VOCABULARY), 128)
    load_transformers(attnpin.pin(padded, INVARIANT), hf)
    losses = [
        x(IDS, None, None, labels=IDS.index_fill(1, IDS[0, :1] * 0, -100)) for x in (model, padded)
    ]
    assert torch.equal(*losses)
    assert (losses[0] == 0).tolist() == [[True] + [False] * 12]
    engine = Engine(source("qwen3", num_hidden_layers=1, initializer_range=0.2))
    send_update(padded, False, lambda: engine)
    assert torch.equal(engine.served.model(IDS).logits, padded(IDS, None, None)[..., :VOCABULARY])
    with pytest.raises(InvarianceError, match="vocab_size is 101, and 128 in invariant_spec"):
        attnpin.pin(gpt(model.config, invariant_spec(model.config, vocab_size=128)), INVARIANT)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("fp8", "e4m3"),
        ("fp4", "e2m1"),
        ("apply_rope_fusion", True),
        ("bias_activation_fusion", True),
        ("bias_dropout_fusion", True),
        ("masked_softmax_fusion", True),
        ("cross_entropy_loss_fusion", True),
        ("gradient_accumulation_fusion", True),
        ("moe_permute_fusion", True),
        ("use_te_activation_func", True),
        ("tp_comm_overlap", True),
        ("transformer_impl", "inference_optimized"),
        ("cuda_graph_impl", "local"),
        ("hidden_dropout", 0.1),
        ("attention_dropout", 0.1),
        ("enable_autocast", True),
        ("fp32_residual_connection", True),
        ("normalization", "LayerNorm"),
        ("activation_func", nn.functional.gelu),
        ("add_bias_linear", True),
        ("rotary_interleaved", True),
        ("window_size", (4, 0)),
        ("multi_latent_attention", True),
        ("mtp_num_layers", 1),
        ("recompute_modules", ["mlp", "moe_act"]),
        ("moe_expert_capacity_factor", 1.0),
        ("moe_router_load_balancing_type", "sinkhorn"),
        ("moe_router_score_function", "sigmoid"),
        ("moe_router_dtype", "fp64"),
        ("moe_input_jitter_eps", 0.1),
        ("moe_token_dispatcher_type", "flex"),
        ("moe_shared_expert_intermediate_size", 8),
    ],
)
def test_a_setting_is_refused_by_name(hf, name, value):
    model = from_transformers(hf)
    setattr(model.config, name, value)  # some would want a GPU's libraries as the config is made
    refusal = rf"can't be invariant:\n  {name} is [^\n]+ Set it to [^\n]+$"
    with pytest.raises(InvarianceError, match=refusal):
        invariant_spec(model.config)
    with pytest.raises(InvarianceError, match=refusal):
        attnpin.pin(model, INVARIANT)


def test_settings_that_are_wrong_only_together(model):
    narrow = {"bf16": True, "num_moe_experts": 2, "num_layers": 2, "moe_router_dtype": "fp32"}
    split = {"tensor_model_parallel_size": 2, "pipeline_model_parallel_size": 2}
    fields = {x.name for x in dataclasses.fields(model.config)}
    split |= {name: None for name in fields if name.endswith("num_weight_shards")}
    with pytest.raises(InvarianceError) as raised:
        invariant_spec(dataclasses.replace(model.config, **narrow, **split))
    named = re.findall(r"\n  (\w+) is", str(raised.value))
    assert named == ["moe_router_dtype", "pipeline_dtype", "sequence_parallel"]
    with pytest.raises(TypeError, match="must be a TransformerConfig"):
        invariant_spec(vars(model.config))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("position_embedding_type", "learned_absolute"),
        ("rotary_percent", 0.5),
        ("seq_len_interpolation_factor", 2.0),
        ("fp16_lm_cross_entropy", True),
    ],
)
def test_an_argument_of_the_model_is_refused_by_name(model, name, value):
    with pytest.raises(InvarianceError, match=f"{name} is {value!r}"):
        attnpin.pin(gpt(model.config, **{name: value}), INVARIANT)


def test_the_model_runs_only_under_an_invariant_pin(hf):
    from megatron.core.transformer.module import Float16Module

    model = from_transformers(hf, bf16=True)
    with pytest.raises(attnpin.BackendError, match="build it from pinned_spec"):
        attnpin.pin(model, "native")
    with pytest.raises(InvarianceError, match="isn't pinned"):
        model(IDS, None, None)
    settings, wrapped = set(vars(model)), Float16Module(model.config, model)
    with attnpin.record() as calls:
        attnpin.pin(wrapped, attnpin.Policy("native", invariant=True))(IDS, None, None)
    assert [(call.backend, call.request.invariant) for call in calls] == [("native", True)]
    attnpin.unpin(wrapped)
    assert set(vars(model)) == settings
    with pytest.raises(InvarianceError, match="isn't pinned"):
        model(IDS, None, None)
    with pytest.raises(TypeError, match="pin another trainer's"):
        send_update(model, False, None)


def test_other_layers_are_refused_by_name(hf):
    from megatron.core.transformer.mlp import MLP

    def refused(change, match, build=from_transformers):
        model = build(hf)
        change(model, model.decoder.layers[0])
        with pytest.raises(InvarianceError, match=match):
            attnpin.pin(model, INVARIANT)(IDS, None, None)

    (twin,) = stock(hf)
    core = twin.decoder.layers[0].self_attention.core_attention
    refused(lambda _, x: setattr(x.self_attention, "core_attention", core), "DotProductAttention")
    refused(lambda _, x: setattr(x.mlp, "__class__", type("Mine", (MLP,), {})), "Mine. changes")
    refused(lambda _, x: setattr(x.mlp, "forward", x.mlp.forward), r"mlp \(MLP\) changes")
    refused(lambda x, _: setattr(x, "output_layer", nn.Sequential(x.output_layer)), "wrapped head")
    hook = lambda _, x: x.mlp.register_forward_pre_hook(lambda _, y: y[0].cumsum(0))  # noqa: E731
    refused(hook, "calls cumsum")
    engines = type("Linear", (nn.Identity,), {"__module__": "transformer_engine.pytorch"})
    for build in (from_transformers, lambda _: twin):
        layer = type("TELinear", (engines,), {})()
        match = r"linear_fc1 \(TELinear\) is TransformerEngine's"
        refused(lambda _, x, layer=layer: setattr(x.mlp, "linear_fc1", layer), match, build)


def test_masks_that_move_no_position_are_taken(model):
    later, last = torch.ones(1, 1, 13, 13, dtype=torch.bool).triu(1), torch.arange(13) > 9
    expected = model(IDS, None, None)[:, :10]
    for mask in (later, later | last, last.view(1, 1, 1, -1)):
        assert torch.equal(model(IDS, None, mask)[:, :10], expected)
    first = last.flip(0)
    for mask in (later | first, first.view(1, 1, 1, -1), later & False, ~last[None], later.float()):
        with pytest.raises(InvarianceError, match="attention_mask that is more than causal"):
            model(IDS, None, mask)


def test_bad_calls_are_refused(model):
    from megatron.core.inference.contexts import StaticInferenceContext

    with pytest.raises(InvarianceError, match="got inference_context"):
        model(IDS, None, None, inference_context=StaticInferenceContext(1, 16))
    with torch.autocast("cpu"), pytest.raises(InvarianceError, match="runs under autocast"):
        model(IDS, None, None)
    keywords, _ = batch_of(model, ROWS, packed=True)
    with pytest.raises(ValueError, match="cu_seqlens ends at 56, but the ranks hold 13"):
        model(**keywords | {"input_ids": IDS})
    keywords["packed_seq_params"].qkv_format = "sbhd"
    with pytest.raises(InvarianceError, match="Use 'thd'"):
        model(**keywords)


@pytest.mark.parametrize(
    ("family", "changes", "match"),
    [
        ("gemma2", {}, "one of these types"),
        ("mistral", {}, "sliding_window is 4 in the transformers model"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act is gelu"),
        ("llama", {"attention_bias": True}, r"o_proj.bias is \[72\] in the transformers model"),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 2.0}}, "rope_type is 'yarn'"),
    ],
)
def test_a_transformers_model_that_computes_something_else_is_refused(family, changes, match):
    with pytest.raises(ValueError, match=match):
        from_transformers(tiny(family, **changes))


def test_a_refused_load_changes_nothing(model):
    before = model(IDS, None, None)
    with pytest.raises(ValueError, match=r"gate_proj.weight is \[8, 72\]|down_proj.weight is"):
        load_transformers(model, source("qwen3", num_hidden_layers=1, intermediate_size=8))
    assert torch.equal(model(IDS, None, None), before)


def test_new_adapters_change_nothing_and_are_all_that_trains(model):
    before = model(IDS, None, None)
    for bad in ({"r": 0}, {"r": 2, "targets": ["q_proj"]}, {"r": 2, "targets": "linear_qkv"}):
        with pytest.raises(ValueError, match=r"r is 0|targets is"):
            add_lora(model, **bad)
    add_lora(model, 2, targets=["linear_qkv", "linear_fc2"])
    assert torch.equal(model(IDS, None, None), before)
    trained = [name.split(".")[-3:-1] for name, x in model.named_parameters() if x.requires_grad]
    assert trained == [[x, f"lora_{y}"] for x in ("linear_qkv", "linear_fc2") for y in "AB"]
    with pytest.raises(ValueError, match="has adapters already"):
        add_lora(model, 2)
