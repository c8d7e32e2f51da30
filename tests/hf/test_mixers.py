"""Models with gated delta nets, Mamba-2 layers and short convolutions."""

import copy
import pickle
import sys

import pytest
import torch
import transformers
from support import models
from support.hybrids import HYBRIDS, KINDS, hybrid, pinned_hybrid
from support.models import INVARIANT, alone, gradients, packed, padded, real_logits, sequences
from transformers.models.lfm2 import modeling_lfm2

import attnpin
from attnpin.compat.transformers import is_before
from attnpin.hf import mixers
from attnpin.hf.layout import Layout

each_family = pytest.mark.parametrize(
    "family", [f if f in KINDS else pytest.param(f, marks=pytest.mark.slow) for f in HYBRIDS]
)
each_kind = pytest.mark.parametrize("family", KINDS)
ROWS = sequences(11, 2, 7)


def mixer_of(model):
    return next(module for module in model.modules() if mixers.state_shapes(module))


@each_family
def test_logits_and_gradients_are_the_stock_models(family):
    stock, model, batch = hybrid(family), pinned_hybrid(family), padded(ROWS)
    torch.testing.assert_close(
        real_logits(model, batch), real_logits(stock, batch), rtol=1e-4, atol=2e-5
    )
    found, expected = gradients(model.train(), batch), gradients(stock.train(), batch)
    assert found.keys() == expected.keys()
    for name, gradient in expected.items():
        assert (found[name] - gradient).abs().max() <= 1e-4 * gradient.abs().max() + 1e-9, name


@each_family
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sampling_has_the_bits_of_training(family, dtype):
    models.assert_sampling_equals_training(pinned_hybrid(family, dtype))


@each_kind
def test_the_stock_model_does_not(family):
    with pytest.raises(AssertionError):
        models.assert_sampling_equals_training(hybrid(family))


@each_family
def test_padding_and_holes_change_no_bits(family):
    model = pinned_hybrid(family)
    expected = alone(model, ROWS)
    batch = padded(ROWS, "left")
    holed = {name: x.repeat_interleave(2, 1) for name, x in batch.items()}
    holed["attention_mask"][:, ::2] = 0
    for each in (batch, holed):
        assert torch.equal(real_logits(model, each), expected)


@each_family
def test_packing_changes_no_bits(family):
    model = pinned_hybrid(family)
    expected = alone(model, ROWS)
    assert torch.equal(model(**packed(ROWS)).logits[0], expected)
    assert torch.equal(model(**packed(ROWS), use_cache=False).logits[0], expected)


@each_kind
@pytest.mark.parametrize("gradients_on", [False, True])
def test_chunks_and_padded_steps_through_a_cache(family, gradients_on):
    model, batch = pinned_hybrid(family), padded(ROWS)
    ids, mask = batch["input_ids"].repeat_interleave(2, 1), batch["attention_mask"]
    mask = torch.stack([mask, torch.zeros_like(mask)], 2).flatten(1)
    cache, logits = transformers.DynamicCache(config=model.config), []
    with torch.set_grad_enabled(gradients_on):
        for begin, end in ((0, 1), (1, 2), (2, 3), (3, 10), (10, 11), (11, 12), (12, 22)):
            step = model(ids[:, begin:end], attention_mask=mask[:, :end], past_key_values=cache)
            logits.append(step.logits)
    found = torch.cat(logits, 1)[mask.bool()]
    assert torch.equal(found, alone(model, ROWS))
    assert cache.get_seq_length() == 22
    if gradients_on:
        weight = model.get_input_embeddings().weight
        whole = real_logits(model, batch)
        torch.testing.assert_close(
            *(torch.autograd.grad(x.sin().mean(), weight) for x in (found, whole))
        )


@each_kind
def test_rollout_and_score_under_lora(family):
    lora = models.with_lora(
        pinned_hybrid(family, torch.bfloat16),
        target_modules=r".*\.(in_proj\w*|q_proj)" if family == "nemotron_h" else "all-linear",
    )
    drawn = attnpin.rollout(lora, **padded(ROWS, "left"), max_new_tokens=5)
    scores = attnpin.score(lora, drawn.input_ids, drawn.attention_mask)
    completed = drawn.completion_mask.bool()
    assert torch.equal(scores[completed], drawn.logprobs[completed])
    scores.sum().backward()
    adapters = [p for p in mixer_of(lora).parameters() if p.requires_grad]
    assert adapters
    assert all(p.grad.any() for p in adapters)


@each_kind
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_and_threads_change_no_gradient(family, reentrant):
    model, batch = pinned_hybrid(family).train(), padded(ROWS, "left")
    expected = gradients(model, batch)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with models.threads(3):
        models.assert_same_tensors(gradients(model, batch), expected)


@each_kind
def test_copies_stay_pinned_and_unpinning_restores_the_stock_model(family):
    model = pinned_hybrid(family)
    expected = alone(model, ROWS)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(real_logits(twin, padded(ROWS, "left")), expected)
        mixer_of(twin).out_proj.weight.data.zero_()
        assert not torch.equal(alone(twin, ROWS), expected)
    assert torch.equal(alone(attnpin.unpin(model), ROWS), alone(hybrid(family), ROWS))


@each_kind
@pytest.mark.parametrize(
    "settings",
    [{"cache_implementation": "static", "disable_compile": True}, {"prefill_chunk_size": 2}],
)
def test_other_ways_to_generate(family, settings):
    models.assert_sampling_equals_training(pinned_hybrid(family), **settings)


@each_kind
def test_beams_move_the_states_with_them(family):
    model, stock = pinned_hybrid(family), hybrid(family)
    prompt = torch.tensor([[5, 6, 7, 8, 5, 6, 7, 8, 5, 6]])
    beams = {"max_new_tokens": 5, "num_beams": 3, "do_sample": False}
    assert torch.equal(model.generate(prompt, **beams), stock.generate(prompt, **beams))


@each_kind
def test_a_draft_takes_its_states_back(family):
    model, prompt = pinned_hybrid(family), torch.tensor([[5, 6, 7, 8, 5, 6, 7, 8, 5, 6]])
    cache = transformers.DynamicCache(config=model.config)
    with torch.no_grad():
        expected = model(prompt).logits
        model(prompt[:, :2], past_key_values=cache)
        cache.activate_past_recording(recurrent_states_to_keep=3)
        model(torch.cat([prompt[:, 2:5], prompt[:, :2] + 9], 1), past_key_values=cache)
        cache.crop(-2)
        assert torch.equal(model(prompt[:, 5:], past_key_values=cache).logits, expected[:, 5:])


@each_kind
def test_autocast(family):
    with torch.autocast("cpu", torch.bfloat16):
        models.assert_sampling_equals_training(pinned_hybrid(family))


def test_a_limit_on_the_time_step_also_holds_in_decoding():
    model, free = (pinned_hybrid("nemotron_h") for _ in range(2))
    vars(mixer_of(model)).update(time_step_limit=(0.5, 0.6), time_step_min=0.5)
    models.assert_sampling_equals_training(model)
    assert not torch.equal(alone(model, ROWS), alone(free, ROWS))


def test_hooks_on_a_mixers_children_run_and_are_watched():
    model = pinned_hybrid()
    before, projection = alone(model, ROWS), mixer_of(model).in_proj_z
    projection.register_forward_hook(lambda module, args, out: out * 2)
    assert not torch.equal(alone(model, ROWS), before)
    projection.register_forward_hook(lambda module, args, out: out.cumsum(1))
    with pytest.raises(attnpin.InvarianceError, match="cumsum"):
        alone(model, ROWS)


@pytest.mark.parametrize(
    ("family", "backend"),
    [
        pytest.param("qwen3_5_text", "eager", marks=pytest.mark.slow),
        *(pytest.param(family, "inductor", marks=pytest.mark.exhaustive) for family in KINDS),
    ],
)
def test_compiling_changes_no_bits(family, backend):
    torch.compiler.reset()
    model, batch = pinned_hybrid(family, torch.bfloat16), padded(ROWS, "left")
    compiled = attnpin.compile(model, backend=backend, fullgraph=True)
    expected = alone(model, ROWS)
    found = real_logits(compiled, batch, use_cache=False)
    assert torch.equal(found, expected)
    found.sum().backward()
    if backend == "inductor":
        assert torch.equal(compiled(**packed(ROWS), use_cache=False).logits[0], expected)
        cache = transformers.DynamicCache(config=model.config)
        with torch.no_grad():
            model(ROWS[0][None, :-2], past_key_values=cache)
            steps = [
                compiled(ROWS[0][None, [i]], past_key_values=cache).logits[0] for i in (-2, -1)
            ]
        assert torch.equal(torch.cat(steps), expected[9:11])


class Engine:
    def __init__(self, mixer):
        self.pools = [
            None if shape is None else torch.full((4, *shape), torch.nan)
            for shape in mixers.state_shapes(mixer)
        ]

    def mixer_states(self, module):
        return mixers.MixerStates(*map(torch.tensor, self.step), *self.pools)


@each_kind
@torch.no_grad()
def test_an_engine_keeps_the_states(family):
    mixer = mixer_of(pinned_hybrid(family))
    x = torch.randn(2, 6, 72, generator=torch.Generator().manual_seed(0))
    expected, engine = mixer(x), Engine(mixer)
    engine.step = ([0, 4], [3], [False])
    first = mixer(x[:1, :4], attnpin_layout=Layout(engine=engine))
    engine.step = ([0, 6, 8], [1, 3], [False, True])
    rest = mixer(torch.cat([x[1], x[0, 4:]])[None], attnpin_layout=Layout(engine=engine))
    assert torch.equal(
        torch.cat([rest[0, :6], first[0], rest[0, 6:]]), expected.flip(0).flatten(0, 1)
    )


def test_a_mixer_called_on_its_own_takes_its_mask():
    mixer = mixer_of(pinned_hybrid())
    x, real = torch.randn(1, 6, 72), torch.tensor([1, 1, 0, 0, 1, 1])
    assert torch.equal(mixer(x, None, real[None])[:, real > 0], mixer(x[:, real > 0]))


@pytest.mark.skipif(not is_before(5, 15), reason="later releases never build it in")
def test_a_gated_norm_of_flas_gives_the_bits_of_transformers_own():
    model = hybrid()
    norm = mixer_of(model).norm
    expected = alone(pinned_hybrid(), ROWS)
    norm.__class__ = type("FusedRMSNormGated", (torch.nn.Module,), {"__module__": "fla.modules"})
    vars(norm).update(eps=norm.variance_epsilon, activation="swish")
    assert torch.equal(alone(attnpin.pin(model, INVARIANT), ROWS), expected)


def variant_of_lfm2(forward):
    """A pinned LFM2 whose mixer has this forward, which may name LFM2's helper."""
    model = hybrid("lfm2")
    model.model.layers[0].conv.__class__ = type(
        "Variant", (modeling_lfm2.Lfm2ShortConv,), {"forward": forward}
    )
    return attnpin.pin(model, INVARIANT)


causal_conv1d_forward = getattr(modeling_lfm2, "causal_conv1d_forward", None)


def plain(self, hidden_states, cache=None, attention_mask=None, **kwargs):
    return causal_conv1d_forward(self.conv, hidden_states.mT, cache, 0, **kwargs).mT


def counting(self, hidden_states, cache=None, attention_mask=None, **kwargs):
    return causal_conv1d_forward(self.conv, hidden_states.mT + cache.get_seq_length(), cache, 0).mT


def dilated(self, hidden_states, cache=None, attention_mask=None, **kwargs):
    return causal_conv1d_forward(self.conv, hidden_states.mT, cache, 0, dilation=2).mT


def summing(self, hidden_states, cache=None, attention_mask=None, **kwargs):
    return causal_conv1d_forward(self.conv, hidden_states.mT, cache, 0).mT.cumsum(1)


def test_a_new_layer_built_on_the_same_helper_is_exact():
    models.assert_sampling_equals_training(variant_of_lfm2(plain))


@pytest.mark.parametrize(
    ("forward", "message"),
    [(counting, "cache's get_seq_length"), (dilated, "dilation="), (summing, "cumsum")],
)
def test_a_layer_that_does_more_is_refused(forward, message):
    with pytest.raises(attnpin.InvarianceError, match=f"Variant.*{message}"):
        alone(variant_of_lfm2(forward), ROWS)


def test_a_helper_that_computes_something_else_is_refused(monkeypatch):
    def convolve(conv, x, cache, layer_idx, activation=None, **kwargs):
        weight = conv.weight.flip(2)
        out = torch.conv1d(x, weight, conv.bias, padding=weight.shape[2] - 1, groups=x.shape[1])
        return (torch.nn.functional.silu(out) if activation else out)[..., : x.shape[2]]

    convolve.__module__ = modeling_lfm2.__name__
    monkeypatch.setattr(sys.modules[__name__], "causal_conv1d_forward", convolve)
    with pytest.raises(attnpin.InvarianceError, match=r"(?i)conv1d"):
        alone(variant_of_lfm2(plain), ROWS)


def test_an_adapter_on_the_convolution_is_refused():
    model = pinned_hybrid("lfm2")
    mixer = mixer_of(model)
    mixer.conv = torch.nn.Sequential(mixer.conv)
    with pytest.raises(attnpin.InvarianceError, match="would ignore"):
        alone(model, ROWS)
