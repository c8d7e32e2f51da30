"""However a product's work is laid out, each output gets the same bits."""

import pytest
import torch

from attnpin.kernels.cpu import primitives


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 33), (17, 70), (161, 300), (320, 512)])
def test_a_few_rows_and_either_layout_equal_many_rows(dtype, outputs, inputs):
    rng = torch.Generator().manual_seed(0)
    x, weight, bias = (
        torch.randn(shape, generator=rng).to(dtype)
        for shape in ((300, inputs), (outputs, inputs), (outputs,))
    )
    expected = primitives.linear(x, weight, bias)
    exact = torch.nn.functional.linear(x.double(), weight.double(), bias.double())
    torch.testing.assert_close(expected, exact.to(dtype), atol=1e-4, rtol=1e-2)
    for rows in (*range(1, 10), 100, 300):
        for some in (x[:rows], x[:rows].T.contiguous().T):
            for layout in (weight, weight.T.contiguous().T):
                assert torch.equal(primitives.linear(some, layout, bias), expected[:rows])
