"""The core's integer sums, on every instruction set."""

import pytest
import torch
from support import sums
from support.models import threads

from attnpin.kernels.cpu import primitives


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("M", "N", "count"), [(1, 1, 1), (7, 83, 3), (200, 270, 2)])
def test_each_run_is_rounded_and_added(on_each_instruction_set, dtype, M, N, count):
    with threads(count):
        on_each_instruction_set(lambda: [sums.check_products(primitives, dtype, [5, 256, 1], M, N)])
        on_each_instruction_set(lambda: [sums.check_rows(primitives, dtype, M, N + 3)])


def test_what_does_not_fit_is_reported(on_each_instruction_set):
    on_each_instruction_set(lambda: sums.check_spoiling(primitives) or [])


@pytest.mark.parametrize("index", [-1, 3])
def test_an_index_out_of_range_is_refused(index):
    (total, spoiled), x, indices = (
        sums.fresh("cpu", 1, 2, 2),
        torch.ones(1, 2),
        torch.tensor([index]),
    )
    with pytest.raises(ValueError, match="out of range"):
        primitives.add_rows(total[0], spoiled, x, None, indices)
    with pytest.raises(ValueError, match="ends must"):
        primitives.add_products(total, spoiled, x, x, indices, indices)
