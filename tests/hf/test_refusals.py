"""An invariant pin never gives a false promise."""

import pytest
import torch
import transformers
from support import models
from support.models import INVARIANT, alone, padded, pinned, sequences, tiny
from torch import nn
from torch.nn import functional

import attnpin
from attnpin.distributed.pins import policy_of

ROWS = sequences(9, 5)
BATCH = padded(ROWS)


class Custom(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@torch.library.custom_op("attnpin_tests::linear", mutates_args=())
def foreign_linear(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x @ weight.T


@torch.library.custom_op("attnpin_tests::overwrite", mutates_args=["x"])
def overwrite(x: torch.Tensor) -> None:
    x.zero_()


UNSOUND = {
    "mean over the batch": lambda x: x - x.mean(0),
    "mean over everything": lambda x: x - x.mean(),
    "largest of everything": lambda x: x / x.abs().max(),
    "sum over tokens": lambda x: x + x.sum(1, keepdim=True),
    "softmax over tokens": lambda x: x.softmax(1),
    "running sum": lambda x: x.cumsum(-1),
    "fractional power": lambda x: x.abs() ** 0.3,
    "unlisted activation": functional.mish,
    "convolution": lambda x: functional.conv1d(x.mT, torch.ones(104, 104, 1)).mT,
    "index_add": lambda x: x.index_add(1, torch.zeros(x.shape[1]).long(), x),
    "noise": lambda x: x + torch.randn_like(x),
    "random integers": lambda x: x + torch.randint(2, x.shape),
    "float64": lambda x: functional.silu(x.double()).float(),
    "out argument": lambda x: torch.sigmoid(x, out=torch.empty_like(x)),
    "numpy": lambda x: torch.from_numpy(x.numpy()),
    "another library's operator": lambda x: torch.ops.attnpin_tests.linear(x, torch.eye(104)),
    "an operator that writes in place": lambda x: overwrite(x) or x,
    "sdpa": lambda x: functional.scaled_dot_product_attention(x, x, x),
    "attention by hand": lambda x: (x @ x.mT).softmax(-1) @ x,
    "attention by einsum": lambda x: torch.einsum("bqd,bkd->bqk", x, x) @ x,
}


@pytest.mark.parametrize("kind", UNSOUND)
@torch.no_grad()
def test_an_unsound_operator_is_refused_by_its_modules_name(kind):
    model = tiny()
    model.model.layers[1].mlp.act_fn = Custom(UNSOUND[kind])
    attnpin.pin(model, INVARIANT)
    with pytest.raises(attnpin.InvarianceError, match=r"^model\.layers\.1\.mlp\.act_fn \(Custom\)"):
        model(**BATCH)


def test_asking_for_a_loss_excuses_no_layer():
    model = pinned()
    model.lm_head = nn.Sequential(model.lm_head, Custom(lambda x: x - x.mean(0)))
    with pytest.raises(attnpin.InvarianceError, match=r"lm_head\.1"):
        model(**BATCH, labels=BATCH["input_ids"])


def test_a_module_of_ones_own_that_is_sound_is_made_invariant():
    def gated(x):
        scaled = x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()
        return torch.add(functional.gelu(scaled), x.softmax(-1), alpha=0.3).sigmoid_()

    model = tiny()
    model.model.layers[0].mlp.act_fn = Custom(gated)
    expected = alone(model, ROWS)
    assert attnpin.verify(attnpin.pin(model, INVARIANT)).ok
    torch.testing.assert_close(alone(model, ROWS), expected, atol=2e-5, rtol=1e-4)


def test_a_norm_is_not_taken_for_the_usual_one_by_its_name():
    class LlamaRMSNorm(type(tiny().model.norm)):
        def forward(self, x):
            return super().forward(x) * (2 if x.shape[1] == 9 else 1)

    model = tiny()
    model.model.norm = LlamaRMSNorm(72)
    expected = alone(model, ROWS)
    found = alone(attnpin.pin(model, INVARIANT), ROWS)
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-4)


class OwnAttention(nn.Module):
    def forward(self, hidden_states, **_):
        return functional.scaled_dot_product_attention(*[hidden_states] * 3), None


def with_own_attention():
    model = tiny()
    model.model.layers[1].self_attn = OwnAttention()
    return model


def with_integer_weights():
    model = tiny()
    layer = model.model.layers[0].mlp.up_proj
    layer.weight = nn.Parameter(layer.weight.to(torch.int8), requires_grad=False)
    return model


def with_quantised_parameter():
    class Params4bit(nn.Parameter):
        pass

    model = tiny()
    model.lm_head.weight = Params4bit(model.lm_head.weight.data)
    return model


def with_torch_quantisation():
    return torch.ao.quantization.quantize_dynamic(tiny(), {"lm_head"})


def with_rope(kind, **more):
    return tiny(rope_parameters={"rope_type": kind, "rope_theta": 1e4, "factor": 2.0, **more})


LONG = {"short_factor": [1.0] * 8, "long_factor": [2.0] * 8, "original_max_position_embeddings": 64}
REFUSED_AT_PIN = {
    r"layers\.1\.self_attn \(OwnAttention\) computes attention itself": with_own_attention,
    r"layers\.0\.mlp\.up_proj \(Linear\) has a torch\.int8 weight": with_integer_weights,
    r"lm_head \(Linear\) holds its weight as a Params4bit": with_quantised_parameter,
    r"lm_head \(Linear\) is a quantised layer": with_torch_quantisation,
    r"embed_tokens \(Embedding\) has a torch\.float64": lambda: tiny(dtype=torch.float64),
    r"rotary_emb .* 'dynamic' rotary": lambda: with_rope("dynamic"),
    r"rotary_emb .* 'longrope' rotary": lambda: with_rope("longrope", **LONG),
}


@pytest.mark.filterwarnings("ignore:.*(deprecated|quantiz)")
@pytest.mark.parametrize("message", REFUSED_AT_PIN)
def test_a_refusal_at_pin_names_the_module_and_changes_nothing(message):
    model = REFUSED_AT_PIN[message]()

    def state():
        modules = [{k: id(v) for k, v in vars(module).items()} for module in model.modules()]
        return modules, dict(vars(model.config))

    before = state()
    with pytest.raises(attnpin.InvarianceError, match=message):
        attnpin.pin(model, INVARIANT)
    assert state() == before


def test_a_failed_pin_keeps_the_earlier_one():
    model = attnpin.pin(with_rope("dynamic"), "reference")
    with pytest.raises(attnpin.InvarianceError):
        attnpin.pin(model, INVARIANT)
    assert policy_of(model).backends == ("reference",)


def test_a_backend_that_could_not_reach_every_layer_is_refused():
    with pytest.raises(attnpin.BackendError, match=r"layers\.1\.self_attn"):
        attnpin.pin(with_own_attention(), "native")


def test_a_backend_that_cannot_run_the_model_never_falls_back():
    with pytest.raises(attnpin.BackendError, match="softcap"):
        attnpin.pin(tiny("gemma2"), "sdpa_flash")(**BATCH)
    with pytest.raises(attnpin.BackendError, match="sdpa_flash"):
        attnpin.pin(tiny(), attnpin.Policy("sdpa_flash", invariant=True))(**BATCH)


@pytest.mark.parametrize(
    ("family", "setting", "name"),
    [("gpt2", "resid_pdrop", r"h\.0\.attn\.resid_dropout"), ("llama", "attention_dropout", "attn")],
)
def test_dropout_is_refused_in_training_mode_only(family, setting, name):
    model = pinned(family, **{setting: 0.1})
    models.assert_sampling_equals_training(model)
    with pytest.raises(attnpin.InvarianceError, match=rf"{name} .*dropout with p=0\.1.*eval"):
        model.train()(**BATCH)


@pytest.mark.parametrize(
    ("setter", "value"),
    [("set_attn_implementation", "sdpa"), ("set_experts_implementation", "auto")],
)
def test_switching_implementation_behind_the_pins_back_is_an_error(setter, value):
    model = pinned("qwen3_moe")
    getattr(model, setter)(value)
    with pytest.raises(attnpin.InvarianceError, match=f"since been set to '{value}'"):
        model(**BATCH)


def test_generate_batch_is_refused_and_leaves_the_pin_in_place():
    model = pinned()
    with pytest.raises(ValueError, match=r"not supported for continuous batching|paged\|attnpin"):
        model.generate_batch([ROWS[0].tolist()], transformers.GenerationConfig(max_new_tokens=1))
    models.assert_sampling_equals_training(model)


def test_a_model_that_computes_on_its_dense_mask_is_told_so():
    with pytest.raises(attnpin.BackendError, match=r"DogeModel.*dense attention mask"):
        attnpin.pin(tiny("doge"), "native")(**BATCH)


def test_attention_weights_are_refused_not_dropped():
    with pytest.raises(ValueError, match="output_attentions"):
        pinned()(**BATCH, output_attentions=True)


def test_hidden_states_can_still_be_asked_for():
    assert len(pinned()(**BATCH, output_hidden_states=True).hidden_states) == 3


def test_a_quantised_cache_is_refused():
    class QuantizedLayer(transformers.DynamicLayer):
        pass

    cache = transformers.Cache(layers=[QuantizedLayer(), QuantizedLayer()])
    with pytest.raises(attnpin.InvarianceError, match="QuantizedLayer"):
        pinned()(ROWS[0][None], None, None, cache)


def test_only_a_module_can_be_pinned():
    with pytest.raises(TypeError, match="model is a str"):
        attnpin.pin("gpt2")
