"""Code that arrives after `pin` is held to its rules, and nothing outlasts a call or the pin."""

from pathlib import Path

import kernels
import pytest
import torch
from support.interrupts import interrupt_at
from support.models import INVARIANT, alone, padded, pinned, real_logits, sequences, tiny
from torch.nn import functional

import attnpin
from attnpin.compat.torch import mode_stacks

ROWS = sequences(19, 3, 7)


def is_invariant(model):
    return torch.equal(real_logits(model, padded(ROWS)), alone(model, ROWS))


def replace_forward(model, head):
    """As verl and Liger do."""

    def forward(logits_to_keep=0, **inputs):
        output = model.model(**inputs)
        output["logits"] = head(output[0], model.lm_head.weight)
        return output

    model.forward = forward
    return model


def test_a_replaced_forward_is_made_invariant():
    model = replace_forward(pinned(), functional.linear)
    drawn = attnpin.rollout(model, ROWS[0][None], max_new_tokens=5)
    scored = attnpin.score(model, drawn.input_ids)
    assert torch.equal(scored * drawn.completion_mask, drawn.logprobs)
    assert torch.equal(alone(model, ROWS), alone(pinned(), ROWS))


def test_a_replaced_forward_that_is_called_first_is_refused_once():
    model = replace_forward(pinned(), functional.linear)
    with pytest.raises(attnpin.InvarianceError, match=r"has been replaced .* attnpin\.pin again"):
        model(input_ids=ROWS[0][None])
    assert is_invariant(model)


def test_a_replaced_forward_that_cannot_be_invariant_is_refused():
    model = replace_forward(pinned(), lambda x, weight: functional.linear(x.cumsum(-1), weight))
    with pytest.raises(attnpin.InvarianceError, match="calls cumsum"):
        attnpin.score(model, ROWS[0][None])


def test_a_layers_replaced_forward_is_watched_too():
    model = pinned()
    mlp = model.model.layers[0].mlp
    mlp.forward = lambda x: functional.linear(x, mlp.up_proj.weight[:72])
    assert is_invariant(model)
    mlp.forward = lambda x: x.cumsum(-1)
    with pytest.raises(attnpin.InvarianceError, match=r"layers\.0 .*calls cumsum"):
        is_invariant(model)


@pytest.mark.parametrize("pin_first", [True, False])
def test_a_hub_kernel_is_refused_by_the_name_of_its_operator(pin_first):
    class HubNorm(torch.nn.Module):
        def forward(self, hidden_states):
            return fused_norm(hidden_states)

    class Repository(kernels.LocalLayerRepository):
        def load(self):
            return HubNorm

    model = pinned() if pin_first else tiny()
    mapping = {"RMSNorm": {"cpu": Repository(Path(), layer_name="HubNorm")}}
    with kernels.use_kernel_mapping(mapping, inherit_mapping=False):
        kernels.kernelize(model, mode=kernels.Mode.INFERENCE, device="cpu")
    with pytest.raises(attnpin.InvarianceError, match=r"layernorm .*calls .*fused_norm"):
        is_invariant(model if pin_first else attnpin.pin(model, INVARIANT))


@torch.library.custom_op("hub::fused_norm", mutates_args=())
def fused_norm(x: torch.Tensor) -> torch.Tensor:
    return functional.rms_norm(x, x.shape[-1:])


def test_a_later_pre_hook_may_pass_embeddings():
    model = pinned()

    def embed(module, args, kwargs):
        ids = kwargs.pop("input_ids")
        return args, kwargs | {"inputs_embeds": module.get_input_embeddings()(ids)}

    model.register_forward_pre_hook(embed, with_kwargs=True)
    assert torch.equal(alone(model, ROWS), alone(pinned(), ROWS))


def test_a_hook_on_the_model_may_normalise_its_logits():
    def normalise(module, args, output):
        output.logits = output.logits - output.logits.logsumexp(-1, keepdim=True)

    model = pinned()
    model.register_forward_hook(normalise)
    assert is_invariant(model)
    torch.testing.assert_close(alone(model, ROWS), alone(tiny(), ROWS).log_softmax(-1))


def test_unpin_takes_the_patch_off_dynamo():
    from torch._dynamo.variables import TorchInGraphFunctionVariable as Patched

    model = pinned()
    alone(model, ROWS)
    assert Patched.call_function.__module__.startswith("attnpin.")
    attnpin.unpin(model)
    assert Patched.call_function.__module__.startswith("torch.")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("call", ["forward", "score", "rollout"])
def test_ctrl_c_at_any_moment_leaves_nothing_open(call):
    model, ids = pinned(num_hidden_layers=1).train(), ROWS[2][None]
    run = {
        "forward": lambda: model(ids).logits,
        "score": lambda: attnpin.score(model, ids),
        "rollout": lambda: attnpin.rollout(model, ids, max_new_tokens=5, seeds=[0]).logprobs,
    }[call]
    expected, before = run(), mode_stacks()
    events = interrupt_at(-1, run)
    for count in range(1, events, events // 400):
        interrupt_at(count, run)
        assert (mode_stacks(), torch.is_grad_enabled()) == (before, True), count
        assert all(module.training for module in model.modules()), count
        assert torch.equal(run(), expected), count
