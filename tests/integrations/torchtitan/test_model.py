"""The invariant model in one process."""

import copy
from dataclasses import replace
from functools import reduce

import pytest
import torch
import transformers
from support.titan_models import (
    FAMILIES,
    VOCABULARY,
    check_gradients,
    logits_by_document,
    loss_of,
    our_model,
    served,
    stock_model,
    stock_pass,
    tiny_spec,
    transformers_model,
    update,
)
from torch.nn.attention import current_flash_attention_impl
from torchtitan.config import CompileConfig, ParallelismConfig, TrainingConfig
from torchtitan.config.override import derive
from torchtitan.distributed import ParallelDims
from torchtitan.models import gpt_oss, llama3, qwen3
from torchtitan.models.common import CosSinRoPE, FeedForward
from torchtitan.models.common.attention import VarlenAttention
from torchtitan.models.common.linear import ScaledBiasRowwiseLinear
from torchtitan.models.common.token_dispatcher import DeepEPTokenDispatcher

import attnpin
from attnpin.distributed.pins import policy_of
from attnpin.integrations.torchtitan import invariant_spec, pinned_spec, transformers_config

POSITIONS = torch.stack(
    [torch.cat([torch.arange(n) for n in row]) for row in ((7, 33), (30, 1, 9))]
)
TOKENS, LABELS = torch.randint(
    VOCABULARY, (2, *POSITIONS.shape), generator=torch.Generator().manual_seed(0)
)
YARN = {"scaling": "yarn", "rope_factor": 4.0, "original_seq_len": 16}


@pytest.mark.parametrize(
    ("family", "dtype", "changes"),
    [
        *((one, dtype, {}) for one in FAMILIES for dtype in (torch.float32, torch.bfloat16)),
        ("llama3", torch.float32, {"fuse_qkv": False, "scaling": "none"}),
        ("llama3", torch.float32, YARN),
        ("qwen3", torch.float32, YARN),
    ],
    ids=str,
)
def test_it_has_transformers_bits_and_stocks_gradients(family, dtype, changes):
    spec = tiny_spec(family, **changes)
    stock = stock_model(spec)
    model = our_model(spec, stock.state_dict(), dtype)
    model.verify_module_protocol()
    theirs = transformers_model(spec, stock.state_dict(), dtype)
    expected, logits = logits_by_document(theirs, TOKENS, POSITIONS), model(TOKENS, POSITIONS)
    assert torch.equal(logits, expected)
    assert torch.equal(model(TOKENS[:1, :5]), expected[:1, :5])
    unpinned, _ = stock_pass(stock, dtype, TOKENS, POSITIONS, LABELS)
    assert not torch.equal(unpinned, expected)
    if dtype == torch.float32:
        torch.testing.assert_close(logits, unpinned, rtol=0, atol=2e-5)
    loss_of(logits, LABELS).backward()
    found = {name: p.grad.float() for name, p in model.named_parameters()}
    check_gradients(found, spec, dtype, TOKENS, POSITIONS, LABELS)


@pytest.mark.parametrize("family", FAMILIES)
def test_it_starts_from_the_weights_that_stock_would(family):
    spec = tiny_spec(family)
    both = stock_model(spec), invariant_spec(spec).model.build()
    for model in both:
        with torch.random.fork_rng(), torch.no_grad():
            torch.manual_seed(0)
            model.init_states()
    torch.testing.assert_close(*(model.state_dict() for model in both), rtol=0, atol=0)


def test_two_models_share_nothing():
    spec, flash = tiny_spec("qwen3_moe"), current_flash_attention_impl()
    spec.model.layers[0].attention.inner_attention = VarlenAttention.Config()
    before, weights = repr(spec), stock_model(spec).state_dict()
    first = our_model(spec, weights)
    expected = first(TOKENS, POSITIONS)
    second, third = invariant_spec(spec, "flash3").model.build(), copy.deepcopy(first)
    second.load_state_dict(weights)
    with pytest.raises(attnpin.BackendError, match="flash3"):
        second(TOKENS, POSITIONS)
    for model in (first, third):
        assert torch.equal(model(TOKENS, POSITIONS), expected)
    for other in (second, third):
        for tensor in (*other.parameters(), *other.buffers()):
            tensor.data.zero_()
        attnpin.unpin(other)
    assert torch.equal(first(TOKENS, POSITIONS), expected)
    assert (repr(spec), current_flash_attention_impl()) == (before, flash)


@pytest.mark.parametrize(
    ("family", "dtype"),
    [("llama3", torch.float32), ("qwen3", torch.bfloat16), ("qwen3_moe", torch.float32)],
    ids=str,
)
def test_an_update_ends_with_the_proof(family, dtype):
    spec = tiny_spec(family)
    model, engine = our_model(spec, stock_model(spec).state_dict(), dtype), served(spec, dtype)
    update(engine, model)
    assert torch.equal(
        logits_by_document(engine.model, TOKENS, POSITIONS), model(TOKENS, POSITIONS)
    )
    model.layers["1"].ffn_norm.register_forward_hook(lambda _, inputs, output: output * 1.01)
    with pytest.raises(ValueError, match="logits differ from the trainer's"):
        update(engine, model)


def test_an_update_names_what_differs_and_no_more():
    spec = tiny_spec("qwen3_moe")
    model = our_model(spec, stock_model(spec).state_dict())
    update(served(spec, torch.float32, max_window_layers=5, max_position_embeddings=999), model)
    with pytest.raises(ValueError, match="num_experts_per_tok: 3 in the trainer, 2 in the engine"):
        update(served(spec, torch.float32, num_experts_per_tok=2), model)
    with pytest.raises(ValueError, match=r"computes in torch\.float32"):
        update(served(spec, torch.bfloat16), model)
    with pytest.raises(ValueError, match="no adapter"):
        update(None, model, adapters_only=True)


def test_every_flavor_has_a_transformers_model_of_its_size():
    for family, flavors in ((llama3, llama3.llama3_configs), (qwen3, qwen3.qwen3_configs)):
        for flavor in flavors:
            spec = family.model_registry(flavor)
            spec.model.layers = spec.model.layers[:1]
            if mixture := spec.model.layers[0].moe:
                mixture.load_balance_coeff = None
            with torch.device("meta"):
                theirs = transformers.AutoModelForCausalLM.from_config(transformers_config(spec))
                ours = invariant_spec(spec).model.build()
            assert sum(p.numel() for p in ours.parameters()) == theirs.num_parameters(), flavor


def as_kind(kind):
    return lambda config: derive(config, kind.Config)


@pytest.mark.parametrize(
    ("family", "path", "value"),
    [
        ("llama3", "feed_forward.w2", as_kind(ScaledBiasRowwiseLinear)),
        ("llama3", "attention.rope", as_kind(CosSinRoPE)),
        ("llama3", "attention.rope", lambda rope: replace(rope, theta=7.0)),
        ("llama3", "attention.wo.bias", True),
        ("llama3", "attention.inner_attention", VarlenAttention.Config(window_size=(3, 0))),
        ("llama3", "attention.qk_norm", tiny_spec("qwen3").model.norm),
        ("llama3", "ffn_norm.eps", 1e-3),
        ("qwen3", "attention.qk_norm", None),
        ("qwen3", "attention.n_kv_heads", 4),
        ("qwen3_moe", "moe.load_balance_coeff", 1e-3),
        ("qwen3_moe", "moe.router.score_func", "sigmoid"),
        ("qwen3_moe", "moe.router.route_scale", 2.5),
        ("qwen3_moe", "moe.router.num_expert_groups", 2),
        ("qwen3_moe", "moe.router.top_k", 2),
        ("qwen3_moe", "moe.router._debug_force_load_balance", True),
        ("qwen3_moe", "moe.shared_experts", FeedForward.Config(w1=None, w2=None, w3=None)),
        ("qwen3_moe", "moe.routed_experts.token_dispatcher", as_kind(DeepEPTokenDispatcher)),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_what_transformers_cannot_follow_is_refused_by_name(family, path, value):
    spec = invariant_spec(tiny_spec(family))
    *parents, field = path.split(".")
    parent = reduce(getattr, parents, spec.model.layers[1])
    setattr(parent, field, value(getattr(parent, field)) if callable(value) else value)
    with pytest.raises(attnpin.InvarianceError, match=f"layers.1.{path}"):
        spec.model.build()


def test_fused_kernels_and_other_models_are_refused():
    with pytest.raises(attnpin.InvarianceError, match="AllGatherFusedQKVLinear"):
        invariant_spec(
            llama3.model_registry("debugmodel", tp_gemm_backend="dist_gemm")
        ).model.build()
    with pytest.raises(attnpin.InvarianceError, match="GptOssModel"):
        invariant_spec(gpt_oss.model_registry("debugmodel"))
    with pytest.raises(attnpin.InvarianceError, match="parallelize_fn"):
        invariant_spec(pinned_spec(llama3.model_registry("debugmodel", attn_backend="varlen")))
    with pytest.raises(ValueError, match="invariant=False"):
        invariant_spec(tiny_spec("llama3"), attnpin.Policy(invariant=False))


def test_a_call_that_cannot_be_honoured_is_refused():
    spec = tiny_spec("llama3")
    model = our_model(spec, stock_model(spec).state_dict())
    with pytest.raises(TypeError, match="attention_masks is a Tensor"):
        model(TOKENS, POSITIONS, POSITIONS)
    with pytest.raises(ValueError, match=r"positions is \(2, 1\)"):
        model(TOKENS, POSITIONS[:, :1])
    with torch.autocast("cpu"), pytest.raises(attnpin.InvarianceError, match="autocast"):
        model(TOKENS, POSITIONS)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"spmd_backend": "full_dtensor"}, "parallelism.spmd_backend is 'full_dtensor'"),
        ({"context_parallel_degree": 2, "context_parallel_load_balancer": "ptrr"}, "balancer"),
        ({"tensor_parallel_degree": 4}, "must divide 2 key heads"),
        ({"tensor_parallel_degree": 2, "context_parallel_degree": 6}, "leaves only 4"),
        ({"expert_parallel_degree": 3}, "must divide 8 experts"),
        ({"compile": True}, "compile.enable is True"),
    ],
)
def test_settings_are_refused_before_anything_is_split(changes, named):
    spec = invariant_spec(tiny_spec("qwen3_moe"))
    settings = {"spmd_backend": "partial_dtensor", "context_parallel_load_balancer": None} | changes
    compiling = CompileConfig(enable=settings.pop("compile", False))
    parallelism = ParallelismConfig(**settings)
    with pytest.raises((ValueError, attnpin.InvarianceError), match=named):
        spec.parallelize_fn(
            spec.model.build(),
            parallel_dims=ParallelDims.from_config(parallelism, 12),
            training=TrainingConfig(disable_cuda_graphs=True),
            parallelism=parallelism,
            compile_config=compiling,
            ac_config=None,
            dump_folder="",
        )


@pytest.mark.slow
def test_torchtitans_configs_are_found_under_our_module():
    from attnpin.integrations.torchtitan import config_registry

    assert {"llama3_405b", "qwen3_30b_a3b", "sft_debugmodel"} < set(dir(config_registry))
    assert not hasattr(config_registry, "model_registry")
    with pytest.warns(UserWarning, match="load_balance_coeff"):
        config = config_registry.qwen3_moe_debug()
    config.model_spec.model.update_from_config(config=config)
    with torch.device("meta"):
        model = config.model_spec.model.build()
    assert policy_of(model).invariant
