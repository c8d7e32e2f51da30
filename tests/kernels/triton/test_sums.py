"""The integer sums of `attnpin.accumulating`, on the Triton kernels."""

import re

import pytest
import torch
from support import ahead_of_time, models, steps, sums
from support.bits import normal

import attnpin
from attnpin.kernels.triton import primitives


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_run_is_rounded_and_added(device, dtype):
    sums.check_products(primitives, dtype, [5, 70, 1], 7, 67, device)
    sums.check_rows(primitives, dtype, 19, 131, device)


@pytest.mark.slow
def test_what_does_not_fit_is_reported(device):
    sums.check_spoiling(primitives, device)


def test_a_run_without_its_first_tokens_has_the_bits_that_zeros_there_would_give(device):
    a, b = (normal(90, 8, dtype=torch.bfloat16, seed=seed).to(device) for seed in range(2))
    a[:37] = 0

    def total(first, places):
        found, ends = sums.fresh(device, 1, 8, 8), torch.tensor([90 - first], device=device)
        primitives.add_products(*found, a[first:], b[first:], places.to(device), ends)
        return found[0]

    whole = total(0, torch.arange(90))
    assert torch.equal(total(37, torch.arange(37, 90)), whole)
    assert not torch.equal(total(37, torch.arange(53)), whole)


@pytest.mark.exhaustive
@pytest.mark.usefixtures("triton_operators")
@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_5_text"])
def test_no_batching_changes_a_models_gradients(device, family):
    small = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 1}
    if family == "gpt_oss":
        small |= {"layer_types": ["sliding_attention"], "num_key_value_heads": 1}
    else:
        small |= {"num_hidden_layers": 2, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
    model = steps.trainable(family, torch.bfloat16, pin=False, **small).to(device)
    attnpin.pin(model, attnpin.Policy("triton", invariant=True))
    documents = [x.to(device) for x in models.sequences(6, 3)]
    together = steps.gradients(model, [documents])
    models.assert_same_tensors(together, steps.gradients(model, [documents[1:], documents[:1]]))
    usual = steps.gradients(model, [documents], block=False)
    torch.testing.assert_close(together, usual, atol=2e-2, rtol=5e-2)


@pytest.mark.parametrize(
    ("arch", "dtype", "size"),
    [
        pytest.param(90, torch.bfloat16, 1024, marks=pytest.mark.slow),
        *(
            pytest.param(*case, marks=pytest.mark.exhaustive)
            for case in (
                *((arch, torch.bfloat16, 1024) for arch in (80, 89, 100, 120)),
                (90, torch.float32, 1024),
                (90, torch.float16, 1),
            )
        ),
    ],
)
def test_the_kernels_compile_and_add_no_float_atomically(arch, dtype, size):
    x = torch.empty(size, size, dtype=dtype, device="meta")
    total, spoiled = x.long(), x.new_empty(1, dtype=torch.int32)
    with ahead_of_time.launches(arch) as seen:
        primitives.add_products(total[None], spoiled, x, x, total[0], total[0, :1])
        primitives.add_rows(total[:1], spoiled, x, x, None)
        primitives.add_rows(total, spoiled, x, None, total[0])
    for launch in seen:
        kernel = launch.compile()
        assert kernel.metadata.shared <= ahead_of_time.SHARED_MEMORY[arch]
        assert not re.search(r"tf32|\b(atom|red)\.global\S*\.b?f\d\d", kernel.asm["ptx"])
        assert not kernel.metadata.enable_fp_fusion
        assert ahead_of_time.registers_and_spills(kernel)[1] == 0
        assert not ahead_of_time.ptxas_complaints(kernel)
