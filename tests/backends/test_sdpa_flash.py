"""Torch's CPU flash kernel, for real. The conformance suite covers it too."""

import pytest
import torch
from support.cases import LAYOUTS, Case
from support.conformance import Subject
from support.oracle import assert_accurate
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from attnpin.backends.adapting import strips
from attnpin.backends.registry import BACKENDS

SDPA_FLASH = Subject(BACKENDS["sdpa_flash"])


class Masks(TorchDispatchMode):
    """Notes the mask of each call that reaches the kernel."""

    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default:
            mask = keywords.get("attn_mask")
            self.shapes.append(None if mask is None else tuple(mask.shape))
        return operator(*arguments, **(keywords or {}))


def mask_shapes(case):
    q, k, v, keywords = case.build()
    with Masks() as masks:
        SDPA_FLASH(q, k, v, **keywords)
    return masks.shapes


def test_the_kernel_is_reached_whatever_the_flags_say_and_they_stay_so():
    with sdpa_kernel(SDPBackend.MATH):
        assert mask_shapes(Case()) == [None]
        assert not torch.backends.cuda.flash_sdp_enabled()


@pytest.mark.parametrize(
    ("case", "shape"),
    [
        (Case(lengths=((9, 9),), causal=True), None),
        (Case(lengths=((1, 9),), causal=True), None),
        (Case(lengths=((4, 9), (4, 9)), causal=True), (1, 1, 4, 9)),
        (Case("padded", ((9, 9), (4, 4)), causal=True), (2, 1, 9, 9)),
        (Case("packed", ((6, 6), (5, 5)) * 4, causal=True), (8, 1, 6, 6)),
    ],
)
def test_masks_are_no_larger_than_they_must_be(case, shape):
    assert mask_shapes(case) == [shape]


@pytest.mark.parametrize("layout", ["packed", "paged+packed"])
@pytest.mark.parametrize("seed", range(4))
def test_many_short_sequences(layout, seed):
    lengths = ((3, 5), (0, 2), (4, 0), (5, 3), (1, 1), (4, 4), (5, 5), (2, 5))
    features = {"window", "alibi", "sinks", "lse", "grouped", "value_dim"}
    case = Case(layout, lengths, causal=seed > 1, features=features, training=True, seed=seed)
    assert mask_shapes(case)[0][0] == len(lengths)
    q, k, v, keywords = case.build()
    assert_accurate(SDPA_FLASH, q, k, v, **keywords)


@pytest.mark.parametrize("scale", [-0.3, 0.0])
def test_a_scale_need_not_be_positive(scale):
    q, k, v, _ = Case(lengths=((9, 9),), training=True).build()
    assert_accurate(SDPA_FLASH, q, k, v, causal=True, scale=scale)


def test_a_sink_of_minus_infinity_is_no_sink():
    q, k, v, _ = Case(lengths=((9, 4),), training=True).build()
    sinks = torch.tensor([-torch.inf, 0, 1, -torch.inf], requires_grad=True)
    assert_accurate(SDPA_FLASH, q, k, v, causal=True, sinks=sinks, return_lse=True)


@pytest.mark.slow
def test_16_bit_gradients_stay_accurate_over_many_tiles():
    generator = torch.Generator().manual_seed(0)
    q, k, v = (
        torch.randn(1, 700, heads, 16, generator=generator).bfloat16().requires_grad_()
        for heads in (4, 1, 1)
    )
    assert_accurate(SDPA_FLASH, q, k, v, causal=True)


@pytest.fixture
def short_strips(monkeypatch):
    monkeypatch.setitem(strips.MOST_ENTRIES, "cpu", 1)
    monkeypatch.setattr(strips, "FEWEST_QUERIES", 3)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("seed", range(4))
def test_a_long_call_goes_in_strips(short_strips, layout, seed):
    features = {"alibi", "sinks", "lse", "grouped"} | ({"window"} if seed < 3 else set())
    lengths = ((19, 19), (4, 4)) if seed % 2 else ((17, 11), (5, 14))
    dtype = torch.bfloat16 if seed == 2 else torch.float32
    case = Case(
        layout, lengths, dtype, causal=seed > 1, features=features, training=True, seed=seed
    )
    q, k, v, keywords = case.build()
    if "packed" not in layout and layout != "paged":
        keywords["bias"] = torch.linspace(-1, 1, k.shape[1]).view(1, 1, 1, -1)
    assert max(shape[2] for shape in mask_shapes(case)) == 3
    assert_accurate(SDPA_FLASH, q, k, v, **keywords)


@pytest.mark.parametrize("padded", [False, True])
def test_a_window_over_many_tokens_builds_only_small_masks(padded):
    q = torch.randn(1, 65536, 1, 8, generator=torch.Generator().manual_seed(0))
    keywords = {"causal": True, "window_size": (63, 0)}
    if padded:
        keywords["key_mask"] = (torch.arange(65536) % 50 > 0)[None]
    with Masks() as masks:
        out = SDPA_FLASH(q, q, q, **keywords)
    assert sum(queries * keys for *_, queries, keys in masks.shapes) <= 65536 * 512
    torch.testing.assert_close(out, Subject(BACKENDS["native"])(q, q, q, **keywords))


def test_wide_strips_keep_no_masks_for_the_backward_pass(short_strips):
    q, k, v, keywords = Case("padded", ((60, 60),), causal=True, training=True).build()
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.shape) or x, lambda x: x):
        SDPA_FLASH(q, k, v, **keywords)
    assert max(shape[3] for shape in kept if shape[:3] == (1, 1, 3)) <= 12


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["dense", "padded"])
def test_strips_trace_whole(short_strips, layout):
    q, k, v, keywords = Case(layout, ((13, 13),), features={"window"}, training=True).build()
    compiled = torch.compile(SDPA_FLASH, backend="eager", fullgraph=True, dynamic=False)
    assert_accurate(compiled, q, k, v, **keywords)
