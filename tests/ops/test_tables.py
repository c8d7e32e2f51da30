"""On CUDA a trainable table's gradient is added up without torch's atomics."""

from contextlib import nullcontext

import pytest
import torch
from support import models
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from attnpin.invariance.mode import InvariantMode
from attnpin.ops import tables


@pytest.fixture
def as_on_cuda(monkeypatch):
    monkeypatch.setattr(tables, "_has_atomics", lambda table: True)


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))


def results(embedding, rows, shape, dtype=torch.int64, **options):
    generator = torch.Generator().manual_seed(0)
    table = torch.randn(rows, 6, generator=generator, requires_grad=True)
    out = embedding(torch.randint(4, shape, generator=generator, dtype=dtype), table, **options)
    out.mul_(2)
    # Whole numbers, which every order adds up alike.
    upstream = torch.randint(-9, 9, out.shape, generator=generator).float()
    return out, torch.autograd.grad(out, table, upstream)[0]


@pytest.mark.parametrize("rows", [5, 3000])
@pytest.mark.parametrize("shape", [(3, 40), (), (0,)], ids=str)
@pytest.mark.parametrize(
    "options",
    [{}, {"padding_idx": 2}, {"dtype": torch.int32}, {"scale_grad_by_freq": True}],
    ids=str,
)
def test_it_equals_torchs(as_on_cuda, rows, shape, options):
    found, expected = (
        results(f, rows, shape, **options) for f in (tables.embedding, functional.embedding)
    )
    assert all(map(torch.equal, found, expected))


def test_a_negative_padding_index_counts_from_the_end(as_on_cuda):
    gradient = results(tables.embedding, 4, (50,), padding_idx=-1)[1]
    assert gradient.any(1).tolist() == [True, True, True, False]


@pytest.mark.exhaustive
def test_it_compiles(as_on_cuda):
    compiled = torch.compile(tables.embedding, fullgraph=True, backend="aot_eager", dynamic=True)
    assert all(map(torch.equal, results(compiled, 5, (3, 9)), results(tables.embedding, 5, (3, 9))))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt_oss", "gpt2"])
def test_no_table_of_a_pinned_model_reaches_torchs_backward(family, request):
    def run():
        with Operators() as seen:
            found = models.gradients(models.pinned(family), models.padded(models.sequences(6, 2)))
        return found, "embedding_dense_backward" in seen.names

    expected, reached = run()
    assert reached
    request.getfixturevalue("as_on_cuda")
    found, reached = run()
    assert not reached
    torch.testing.assert_close(found, expected)


PICKS = {
    "index_select": lambda x, ids: x.index_select(0, ids),
    "along columns": lambda x, ids: torch.index_select(x, 1, ids),
    "gather": lambda x, ids: x.gather(0, ids[:, None].expand(-1, 6)),
    "take_along_dim": lambda x, ids: x.take_along_dim(ids.expand(5, -1), 1),
}


@pytest.mark.parametrize("name", PICKS)
def test_other_look_ups_add_their_gradients_in_order_too(as_on_cuda, name):
    table, ids = torch.nn.Parameter(torch.randn(5, 6)), torch.tensor([3, 0, 3, 3, 1])

    def run(mode):
        with mode:
            out = PICKS[name](table, ids)
        with Operators() as seen:
            (gradient,) = torch.autograd.grad(out, table, (9 * out.detach()).round())
        return out, gradient, not {"index_add", "scatter_add"}.isdisjoint(seen.names)

    (*found, atomic), (*expected, stock_atomic) = run(InvariantMode()), run(nullcontext())
    assert all(map(torch.equal, found, expected))
    assert (atomic, stock_atomic) == (False, True)
