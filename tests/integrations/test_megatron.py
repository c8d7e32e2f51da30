"""Real megatron-core models on a CPU, beside the same with Megatron's own attention."""

from unittest import mock

import pytest
import torch
from support.oracle import oracle
from support.without_cuda import stand_ins
from torch import distributed

import attnpin
from attnpin.integrations.megatron import CoreAttention, pinned_spec

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

NATIVE = attnpin.Policy("native", invariant=True)
IDS = torch.randint(96, (2, 13), generator=torch.Generator().manual_seed(0))
POSITIONS = torch.arange(13).expand(2, -1)
LATER = torch.ones(1, 1, 13, 13, dtype=torch.bool).triu(1)


def _window_mask(queries, keys, window):
    seen = torch.ones(queries, keys, dtype=torch.bool).triu(keys - queries - window[0])
    return ~seen.tril(keys - queries + window[1])


@pytest.fixture(scope="module", autouse=True)
def megatron_on_a_cpu():
    from megatron.core import parallel_state

    with stand_ins(), pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        softmax = "megatron.core.fusions.fused_softmax"
        patch.setattr(f"{softmax}.get_sliding_window_causal_mask", _window_mask)
        patch.setattr(f"{softmax}.get_default_causal_mask", lambda n: _window_mask(n, n, (n, 0)))
        distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
        parallel_state.initialize_model_parallel()
        yield
        parallel_state.destroy_model_parallel()
        distributed.destroy_process_group()


def config_of(**changes):
    from megatron.core.transformer import TransformerConfig

    sizes = {"num_layers": 2, "hidden_size": 48, "num_attention_heads": 4, "num_query_groups": 2}
    plain = {"attention_dropout": 0.0, "hidden_dropout": 0.0, "use_cpu_initialization": True}
    return TransformerConfig(**sizes | plain | {"init_method_std": 0.2} | changes)


def gpt(policy="stock", **changes):
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec

    spec = get_gpt_layer_local_spec()
    spec = spec if policy == "stock" else pinned_spec(spec, policy)
    # Megatron writes TransformerEngine's variables for the whole process.
    with torch.random.fork_rng(), mock.patch.dict("os.environ"):
        torch.manual_seed(0)
        return GPTModel(config_of(**changes), spec, 96, 32, position_embedding_type="rope")


def core(mask_type="causal", policy=NATIVE, **changes):
    from megatron.core.transformer.enums import AttnMaskType

    return CoreAttention(config_of(**changes), 1, AttnMaskType[mask_type], "self", policy=policy)


def step(model, mask=None):
    logits = model(IDS, POSITIONS, mask)
    torch.nn.functional.cross_entropy(logits.mT, IDS.roll(-1, 1)).backward()
    return logits.detach(), {n: p.grad for n, p in model.named_parameters() if p.requires_grad}


def assert_alike(model, stock, mask=None):
    model.load_state_dict(stock.state_dict())
    with attnpin.record() as calls:
        found = step(model, mask)
    assert [(call.backend, call.request.invariant) for call in calls] == [("native", True)] * 2
    torch.testing.assert_close(found, step(stock, mask), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"window_size": (3, 0), "window_attn_skip_freq": 2},
        {"softmax_type": "learnable", "softmax_scale": 0.5},
        {"softmax_type": "off-by-one"},
        {"apply_query_key_layer_scaling": True},
    ],
    ids=str,
)
def test_a_model_trains_as_with_megatrons_own_attention(changes):
    assert_alike(gpt(NATIVE, **changes), gpt(**changes))


def test_a_mask_that_resets_at_documents_is_honoured():
    documents = torch.arange(13) >= 5
    assert_alike(gpt(NATIVE), gpt(), LATER | (documents[:, None] != documents))


def test_the_data_loaders_causal_mask_needs_no_backend_that_takes_masks():
    with attnpin.record() as calls:
        gpt(NATIVE)(IDS, POSITIONS, LATER)
    assert [(call.request.causal, call.request.mask) for call in calls] == [(True, False)] * 2


class Adapted(torch.nn.Module):
    """LoRA round one of Megatron's linear layers, which return their bias apart."""

    def __init__(self, base):
        super().__init__()
        self.base = base
        self.lora_a = torch.nn.Linear(base.input_size, 4, bias=False)
        self.lora_b = torch.nn.Linear(4, base.output_size, bias=False)

    def forward(self, x):
        output, bias = self.base(x)
        return output + self.lora_b(self.lora_a(x)), bias


def adapted(model):
    for layer in model.requires_grad_(False).decoder.layers:
        for name in ("linear_qkv", "linear_proj"):
            setattr(layer.self_attention, name, Adapted(getattr(layer.self_attention, name)))
    return model


def test_the_policy_holds_under_lora():
    model = adapted(gpt(NATIVE))
    assert_alike(model, adapted(gpt()))
    trained = [name for name, p in model.named_parameters() if p.grad is not None]
    assert len(trained) == 8
    assert all("lora_" in name for name in trained)
    with pytest.raises(attnpin.BackendError, match="flash3"):
        adapted(gpt("flash3"))(IDS, POSITIONS, None)


def test_decoding_with_megatrons_static_cache():
    from megatron.core.inference.contexts import StaticInferenceContext

    model, context, pieces = gpt(NATIVE).eval(), StaticInferenceContext(2, 32), []
    context.materialize_only_last_token_logits = False
    with torch.no_grad():
        for start, end in ((0, 6), (6, 12), (12, 13)):
            arguments = IDS[:, start:end], POSITIONS[:, start:end], None
            pieces.append(model(*arguments, inference_context=context, runtime_gather_output=True))
            context.sequence_len_offset = end
        whole = model(IDS, POSITIONS, None)
    torch.testing.assert_close(torch.cat(pieces, 1), whole, rtol=1e-4, atol=1e-4)


def test_packed_sequences_through_a_model():
    from megatron.core.packed_seq_params import PackedSeqParams

    model, ends = gpt(NATIVE), torch.tensor([0, 13, 26], dtype=torch.int32)
    packed = PackedSeqParams("thd", ends, ends, max_seqlen_q=13, max_seqlen_kv=13)
    found = model(IDS.view(1, -1), POSITIONS.reshape(1, -1), None, packed_seq_params=packed)
    expected = gpt()(IDS, POSITIONS, None)
    torch.testing.assert_close(found.view_as(expected), expected, rtol=1e-4, atol=1e-4)


def qkv(*tokens, values=12):
    generator = torch.Generator().manual_seed(1)
    shapes = (4, 12), (2, 12), (2, values)
    return [torch.randn(*tokens, *shape, generator=generator) for shape in shapes]


def test_padding_between_packed_sequences_changes_no_bit():
    from megatron.core.packed_seq_params import PackedSeqParams

    inputs, real, padded = qkv(16), torch.tensor([0, 5, 11]), torch.tensor([0, 8, 16])
    packed = PackedSeqParams("thd", real, real, padded, padded, 6, 6)
    found = core()(*inputs, packed_seq_params=packed)
    alone = core()(*(x[8:14, None] for x in inputs))
    assert torch.equal(found[8:14], alone[:, 0])
    with pytest.raises(ValueError, match="padding between sequences"):
        core("no_mask")(*inputs, packed_seq_params=packed)


@pytest.mark.parametrize("mask_type", ["padding", "padding_causal"])
def test_padding_masks_a_bias_and_narrower_values(mask_type):
    inputs, real = qkv(9, 2, values=8), torch.arange(9) < torch.tensor([[9], [4]])
    bias = torch.randn(1, 4, 9, 9, generator=torch.Generator().manual_seed(2))
    found = core(mask_type, "reference")(*inputs, ~real[:, None, None], attention_bias=bias)
    options = {"causal": "causal" in mask_type, "key_mask": real, "bias": bias}
    expected = oracle(*(x.transpose(0, 1) for x in inputs), **options).float()
    torch.testing.assert_close(found, expected.transpose(0, 1).flatten(2))


def test_the_config_fills_in_what_the_policy_leaves_unset():
    from megatron.core.transformer.enums import AttnBackend

    flags = {"attention_backend": AttnBackend.flash, "deterministic_mode": True}
    policy = core(policy=None, **flags).attention.policy
    assert (policy.backend, policy.deterministic) == ("flash", True)
    assert core(policy="native", **flags).attention.policy.backend == "native"
    attnpin.check_ranks(gpt(NATIVE))


def test_sinks_are_saved_as_megatron_saves_them():
    def described(model):
        metadata = {"dp_cp_group": distributed.group.WORLD}
        entries = model.sharded_state_dict(metadata=metadata).items()
        return {name: (x.key, x.global_shape) for name, x in entries if "core_attention" in name}

    found = described(gpt(NATIVE, softmax_type="learnable"))
    assert len(found) == 2
    assert found == described(gpt(softmax_type="learnable"))


def test_every_layer_of_a_block_is_pinned_and_the_spec_is_left_alone():
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec

    block = get_gpt_decoder_block_spec(config_of(num_moe_experts=2, moe_layer_freq=2), False)
    before = repr(block)
    layers = [
        layer.submodules.self_attention.submodules for layer in pinned_spec(block).layer_specs
    ]
    assert [layer.core_attention.module for layer in layers] == [CoreAttention] * 2
    assert repr(block) == before


def test_nothing_is_dropped_in_silence():
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec

    for setting in ({"context_parallel_size": 2}, {"qk_clip": True}, {"flash_decode": True}):
        with pytest.raises(ValueError, match=next(iter(setting))):
            core(**setting)
    with pytest.raises(ValueError, match="must be boolean"):
        core()(*qkv(5, 1), torch.zeros(1, 1, 5, 5))
    with pytest.raises((attnpin.BackendError, ValueError), match="dropout"):
        core(attention_dropout=0.1)(*qkv(5, 1))
    with pytest.raises(ValueError, match="no core_attention"):
        pinned_spec(config_of())
    with pytest.raises(ValueError, match="native"):
        pinned_spec(get_gpt_layer_local_spec(), "natve")
    spec = get_gpt_layer_local_spec()
    spec.submodules.self_attention.submodules.core_attention = torch.nn.Identity
    with pytest.raises(ValueError, match="is Identity"):
        pinned_spec(spec)
