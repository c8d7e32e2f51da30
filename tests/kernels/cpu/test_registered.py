"""The kernels as `torch.ops.attnpin`, where no dispatcher of ours has checked the arguments."""

import pytest
import torch
from support.bits import normal

import attnpin
from attnpin.ops import activations, logprobs, norms, products  # noqa: F401  (they register)

OPS = torch.ops.attnpin
TENSORS = (
    "q", "k", "v", "sinks", "slopes", "mask", "bias", "key_mask", "kv_lens", "block_table",
    "cu_seqlens_q", "cu_seqlens_k",
)  # fmt: skip


def leaf(*shape, dtype=torch.float32):
    return normal(*shape, dtype=dtype).requires_grad_()


def attention_arguments(dtype=torch.float32, training=True, **changes):
    given = {"q": leaf(2, 5, 4, 8, dtype=dtype)} | {
        name: leaf(2, 7, 2, 8, dtype=dtype) for name in "kv"
    }
    return (*map((given | changes).get, TENSORS), -1, -1, -1, 0, 0.3, 0.0, True, training)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("cpu_attention", attention_arguments(sinks=leaf(4), kv_lens=torch.tensor([7, 5]))),
        ("cpu_attention", attention_arguments(torch.bfloat16, training=False)),
        ("linear", (leaf(2, 3, 8), leaf(5, 8), leaf(5))),
        ("linear", (leaf(3, 8), leaf(5, 8), None)),
        ("batched_matmul", (leaf(2, 3, 8), leaf(2, 8, 5))),
        ("grouped_matmul", (leaf(6, 8), leaf(2, 8, 5), torch.tensor([2, 5]))),
        ("row_sum", (leaf(3, 8),)),
        ("norm", (leaf(2, 3, 8), leaf(8), None, 1e-5, True, 0.0, torch.float32)),
        ("activation", (leaf(3, 8), "silu")),
        ("logprobs", (leaf(3, 8), torch.tensor([0, 7, 2]), 0.7)),
    ],
)
def test_opcheck(name, arguments):
    report = torch.library.opcheck(getattr(OPS, name).default, arguments)
    assert set(report.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    "changes",
    [
        {"k": normal(2, 7, 2, 4)},
        {"k": normal(1, 7, 2, 8), "v": normal(1, 7, 2, 8)},
        {"k": normal(2, 7, 3, 8), "v": normal(2, 7, 3, 8)},
        {"v": normal(2, 6, 2, 8)},
        {"v": normal(2, 7, 2, 8).half()},
        {"sinks": normal(3)},
        {"sinks": normal(4).half()},
        {"slopes": normal(1, 4)},
        {"mask": torch.ones(2, 4, 5, 6, dtype=torch.bool)},
        {"bias": normal(2, 4, 4, 7)},
        {"key_mask": torch.ones(2, 6, dtype=torch.bool)},
        {"kv_lens": torch.tensor([7])},
        {"kv_lens": torch.tensor([7, 8])},
        {"kv_lens": torch.tensor([-1, 2])},
        {"kv_lens": torch.tensor([1.0, 2.0])},
        {"block_table": torch.tensor([[0], [2]])},
        {"block_table": torch.tensor([[0]])},
        {"cu_seqlens_q": torch.tensor([0, 5])},
        {"q": normal(5, 4, 8), "cu_seqlens_q": torch.tensor([0, 5])},
    ],
    ids=lambda changes: "-".join(changes),
)
def test_attention_tensors_that_do_not_fit_are_refused(changes):
    with pytest.raises(ValueError, match=r"\w"):
        OPS.cpu_attention(*attention_arguments(**changes))


@pytest.mark.parametrize(
    "call",
    [
        lambda: OPS.linear(normal(3, 8), normal(5, 9), None),
        lambda: OPS.linear(normal(3, 8), normal(5, 8), normal(4)),
        lambda: OPS.linear(normal(3, 8), normal(5, 8).half(), None),
        lambda: OPS.batched_matmul(normal(2, 3, 8), normal(1, 8, 5)),
        lambda: OPS.grouped_matmul(normal(6, 8), normal(2, 8, 5), torch.tensor([4, 7])),
        lambda: OPS.grouped_outer(normal(6, 8), normal(4, 5), torch.tensor([2, 6])),
        lambda: OPS.norm(normal(3, 8), normal(7), None, 1e-5, False, 0.0, torch.float32),
        lambda: OPS.activation_gradient(normal(8), normal(7), "silu"),
        lambda: OPS.logprobs(normal(3, 8), torch.tensor([0, 1]), 1.0),
    ],
)
def test_other_tensors_that_do_not_fit_are_refused(call):
    with pytest.raises(ValueError, match=r"\w"):
        call()


def test_a_tensor_whose_memory_was_freed_is_refused():
    q, k, v = (normal(1, 4, 2, 8, seed=seed) for seed in range(3))
    k.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="k has no memory"):
        attnpin.attention(q, k, v, policy="native")


def test_a_second_derivative_is_refused_rather_than_wrong():
    q = leaf(1, 4, 2, 8)
    out = attnpin.attention(q, q, q, policy="native")
    (gradient,) = torch.autograd.grad(out.sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        gradient.sum().backward()


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_per_sample_gradients_under_torch_func_equal_ordinary_ones():
    def loss(weight, x):
        q = products.linear(norms.rms_norm(x, None, 1e-6), weight)
        return attnpin.attention(q, q, q, causal=True, policy="native").square().sum()

    weight, samples = leaf(8, 8), normal(3, 1, 5, 2, 8)
    expected = torch.stack([torch.autograd.grad(loss(weight, x), weight)[0] for x in samples])
    assert torch.equal(torch.func.grad(loss)(weight, samples[0]), expected[0])
    assert torch.equal(torch.vmap(torch.func.grad(loss), (None, 0))(weight, samples), expected)
