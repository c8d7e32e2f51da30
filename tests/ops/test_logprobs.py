"""A temperature for each row, and truncated vocabularies. test_rowwise.py has the rest."""

import pytest
import torch
from support.bits import assert_all_same, normal, with_gradients
from torch._subclasses import FakeTensorMode

import attnpin

TOKENS = torch.tensor([[5, 70, 2], [9, 0, 41]])
MASK = torch.tensor(
    [
        [[5, 76, 33, 1], [70, -1, -1, -1], [-1, -1, -1, -1]],
        [[64, 9, 10, -1], [0, 32, 64, 8], [40, 41, -1, -1]],
    ]
)
TEMPERATURES = torch.tensor([[0.7, 1.0, 1.3], [0.01, 0.3, 9.0]], dtype=torch.float64)


def run(logits, tokens=TOKENS, **keywords):
    return with_gradients(lambda x: attnpin.logprobs(x, tokens, **keywords), logits)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("mask", [None, MASK])
def test_each_row_has_the_bits_of_its_own_temperature(dtype, mask):
    logits = 3 * normal(2, 3, 77, dtype=dtype)
    together = run(logits, temperature=TEMPERATURES, sampling_mask=mask)
    for temperature in TEMPERATURES.flatten().tolist():
        alone, row = (
            run(logits, temperature=temperature, sampling_mask=mask),
            TEMPERATURES.eq(temperature),
        )
        assert_all_same({"together": [x[row] for x in together], "alone": [x[row] for x in alone]})
        assert not torch.equal(together[0], alone[0])


def test_temperatures_line_up_with_the_leading_dimensions():
    logits = normal(2, 3, 77)
    forms = [0.5, 2.0], torch.tensor([[0.5], [2.0]]), torch.tensor([[0.5] * 3, [2.0] * 3])
    assert_all_same({str(form): run(logits, temperature=form) for form in forms})
    assert_all_same({str(t): run(logits, temperature=t) for t in (0.7, torch.tensor(0.7))})


def test_a_mask_normalises_over_its_ids():
    logits = 3 * normal(2, 3, 77)
    listed = (MASK[..., None] == torch.arange(77)).any(2) | (MASK < 0).all(2, keepdim=True)

    def exact(x):
        tempered = (x / 0.7).masked_fill(~listed, -torch.inf)
        return tempered.log_softmax(-1).gather(2, TOKENS[..., None])[..., 0]

    found = run(logits, temperature=0.7, sampling_mask=MASK)
    torch.testing.assert_close(found, [x.float() for x in with_gradients(exact, logits.double())])
    assert found[0][0, 1] == 0
    shuffled = MASK[..., torch.tensor([2, 0, 3, 1, 0])]
    wider = torch.nn.functional.pad(MASK, (3, 40), value=-1).int()
    assert_all_same(
        {
            "listed": found,
            "shuffled, with a repeat": run(logits, temperature=0.7, sampling_mask=shuffled),
            "wider": run(logits, temperature=0.7, sampling_mask=wider),
        }
    )
    dense = run(logits.masked_fill(~listed, -torch.inf), temperature=0.7)
    assert all(map(torch.equal, found, dense))


def test_no_ids_and_all_ids_both_mean_the_whole_vocabulary():
    logits, masks = normal(2, 3, 77), (None, MASK[..., :0], torch.arange(77).expand(2, 3, -1))
    assert_all_same({i: run(logits, sampling_mask=mask) for i, mask in enumerate(masks)})


def test_a_token_outside_its_set_is_impossible():
    found, gradient = run(normal(1, 9), torch.tensor([4]), sampling_mask=torch.tensor([[1, 2]]))
    assert found.item() == -torch.inf
    assert gradient.isfinite().all()


def test_no_value_is_read_on_the_host():
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        logits, tokens, temperature, mask = map(
            mode.from_tensor, (normal(2, 3, 77), TOKENS, TEMPERATURES, MASK)
        )
        found = attnpin.logprobs(logits, tokens, temperature=temperature, sampling_mask=mask)
    assert found.shape == (2, 3)


@pytest.mark.slow
def test_it_compiles_whole():
    def truncated(x):
        return attnpin.logprobs(x, TOKENS, temperature=TEMPERATURES, sampling_mask=MASK)

    compiled = torch.compile(truncated, backend="aot_eager", fullgraph=True)
    logits = normal(2, 3, 77)
    assert_all_same({f: with_gradients(f, logits) for f in (truncated, compiled)})


@pytest.mark.parametrize(
    ("keywords", "error", "words"),
    [
        ({"temperature": torch.ones(3)}, ValueError, r"temperature is \(3,\)"),
        ({"temperature": torch.tensor([1.0, 0.0])}, ValueError, "temperature holds 0.0"),
        ({"temperature": torch.tensor([1.0, torch.nan])}, ValueError, "temperature holds nan"),
        ({"temperature": [1.0, "hot"]}, TypeError, "temperature is 'hot'"),
        ({"temperature": torch.ones(2, requires_grad=True)}, TypeError, "no gradient"),
        ({"sampling_mask": MASK[0]}, ValueError, r"sampling_mask is \(3, 4\)"),
        ({"sampling_mask": MASK > 0}, TypeError, "sampling_mask is torch.bool"),
        ({"sampling_mask": MASK + 1}, ValueError, "sampling_mask holds 77"),
        ({"sampling_mask": MASK - 99}, ValueError, "sampling_mask holds -94"),
    ],
)
def test_bad_arguments(keywords, error, words):
    with pytest.raises(error, match=words):
        attnpin.logprobs(normal(2, 3, 77), TOKENS, **keywords)
