"""Segments of keys: a row has the same bits whether one program meets them all, or many do.

Most tests shrink the segment to two key tiles, so that short sequences have several.
"""

import itertools
import math

import pytest
import torch
from support.ahead_of_time import launches
from support.cases import FEATURES, LAYOUTS, Case
from support.guarantee import LINES, Sample, Trial, same_bits
from support.interpreter import interpreted
from support.oracle import assert_accurate, results

from attnpin.dispatch.arguments import checked_call
from attnpin.kernels.triton import attention, plans, tiles
from attnpin.kernels.triton.records import SEGMENT

SLOW, EXHAUSTIVE = pytest.mark.slow, pytest.mark.exhaustive
WHOLE, SPLIT = ["forward_kernel"], ["split_kernel", "merge_kernel"]
SHORT = {torch.float32: 64, torch.float16: 128, torch.bfloat16: 128}
LSE = frozenset({"lse"})
EVERYTHING = frozenset({"softcap", "sinks", "alibi", "value_dim", "lse"})


@pytest.fixture
def tweak(monkeypatch):
    def change(**constants):
        for name, value in constants.items():
            monkeypatch.setattr(plans, name, value)

    return change


@pytest.fixture
def launched(monkeypatch):
    """The name, the grid and the arguments of each attention kernel that is started."""
    seen, launch = [], attention.launch

    def noting(kernel, programs, device, *arguments, **options):
        seen.append((kernel.__name__, programs, arguments))
        launch(kernel, programs, device, *arguments, **options)

    monkeypatch.setattr(attention, "launch", noting)
    return seen


def names(launched):
    found = [name for name, *_ in launched]
    launched.clear()
    return found


def assert_same(found, expected):
    assert all(same_bits(found[name], expected[name]) for name in ("out", "lse"))


def test_a_segment_is_whole_key_tiles_on_every_gpu():
    for capability, dtype, block in itertools.product((80, 89, 90, 100), SHORT, (64, 128, 256)):
        with launches(capability):
            table = tiles.attention_tiles(torch.device("meta"), dtype, block)
        assert SEGMENT % table["prefill"].keys == SEGMENT % table["decode"].keys == 0


def decoding_case(layout, dtype, features):
    keys = 3 * SHORT[dtype] + 5
    lengths = ((2, keys), (1, keys // 2), (0, 0), (1, 3))
    features = frozenset(features) | {"lse", "grouped"}
    return Case(layout, lengths, dtype, 16, True, features, (keys - 45, 0), page_size=7, seed=1)


def split_cases():
    quick = {("paged+packed", torch.bfloat16, "plain"), ("padded+cached", torch.float32, "rich")}
    kinds = {"plain": (), "rich": ("window", *EVERYTHING)}
    for layout, dtype, kind in itertools.product(LAYOUTS, (torch.float32, torch.bfloat16), kinds):
        mark = SLOW if (layout, dtype, kind) in quick else EXHAUSTIVE
        case = decoding_case(layout, dtype, kinds[kind])
        yield pytest.param(case, marks=mark, id=f"{layout}-{dtype}-{kind}")


@pytest.mark.parametrize("case", list(split_cases()))
def test_splitting_changes_no_bit(invariant, tweak, launched, case):
    q, k, v, keywords = case.build(invariant.device)
    tweak(SEGMENT=SHORT[case.dtype], _ENOUGH_PROGRAMS=1)
    whole = assert_accurate(invariant, q, k, v, **keywords)
    assert names(launched) == WHOLE
    tweak(_ENOUGH_PROGRAMS=512)
    assert_same(results(invariant, q, k, v, **keywords), whole)
    assert names(launched) == SPLIT


@SLOW
@pytest.mark.parametrize(("splits", "slots"), [(2, 6), (2, 3), (3, 3)])
def test_nor_do_fewer_programs_or_slots_than_segments(invariant, monkeypatch, tweak, splits, slots):
    trial = Trial(invariant, Sample(330, heads=(2, 1), features=LSE))
    qkv = trial.q[None, -1:], trial.k[None], trial.v[None]

    def attend(share):
        monkeypatch.setattr(attention, "splits_and_slots", lambda *_: share)
        return results(invariant, *qkv, return_lse=True)

    unsegmented = attend((1, 1))
    tweak(SEGMENT=64)
    whole = attend((1, 1))
    assert not same_bits(whole["out"], unsegmented["out"])
    assert_same(attend((splits, slots)), whole)


def guarantee_trials():
    samples = {
        "float32": Sample(140, 37, torch.float32, 8, (1, 1), EVERYTHING),
        "windowed": Sample(300, 150, torch.bfloat16, heads=(1, 1), features=LSE | {"window"}),
    }
    lines = [line for line in LINES if "thread" not in line.__name__]
    for line, name in itertools.product(lines, samples):
        quick = (line.__name__, name) == ("decoding_and_chunked_prefill", "float32")
        mark = SLOW if quick else EXHAUSTIVE
        yield pytest.param(line, samples[name], marks=mark, id=f"{line.__name__}-{name}")


@pytest.mark.parametrize(("line", "sample"), list(guarantee_trials()))
def test_bits_do_not_depend_on(invariant, tweak, line, sample):
    tweak(SEGMENT=SHORT[sample.dtype])
    line(Trial(invariant, sample))


def assert_rows_stand_alone(attend, trial, queries, left, rows):
    """Against a cache that has dropped all that the row can't see, which has no window to slide."""
    q, k, v = (x[None] for x in trial.qkv)
    out, lse = attend(q[:, -queries:], k, v, window_size=(left, 0), return_lse=True)
    for row in rows:
        seen, here = slice(max(row - left, 0), row + 1), [row - trial.tokens]
        alone, alone_lse = attend(q[:, [row]], k[:, seen], v[:, seen], return_lse=True)
        assert same_bits(alone, out[:, here]), f"the bits of row {row} differ"
        assert same_bits(alone_lse, lse[..., here]), f"the bits of row {row}'s lse differ"


@SLOW
def test_staggered_rows_count_segments_from_their_own_first_keys(invariant, tweak, monkeypatch):
    """Three rows of one tile start one key tile apart, and so close their segments in turn."""
    tweak(SEGMENT=64)
    trial = Trial(invariant, Sample(140, heads=(1, 1)))
    assert_rows_stand_alone(invariant, trial, 66, 70, (74, 106, 138, 139))


@EXHAUSTIVE
@pytest.mark.parametrize("left", [-1, 70])
def test_bits_do_not_depend_on_a_tiles_height(invariant, tweak, left):
    q, k, v = (x[None] for x in Trial(invariant, Sample(170, heads=(2, 1))).qkv)
    table = tiles.attention_tiles(q.device, q.dtype, 16)

    def attend(queries, height):
        taller = {stage: tile._replace(queries=height) for stage, tile in table.items()}
        tweak(SEGMENT=64, attention_tiles=lambda *_: taller)
        return results(invariant, q[:, -queries:], k, v, window_size=(left, 0), return_lse=True)

    for queries in (20, 70):  # split, and not
        assert_same(attend(queries, 16), attend(queries, 64))


@EXHAUSTIVE
@pytest.mark.parametrize("capability", [(8, 0), (9, 0)], ids=str)
def test_at_the_real_length(invariant, launched, capability):
    tokens = 2 * SEGMENT + 200
    trial = Trial(invariant, Sample(tokens, 33, torch.bfloat16, heads=(1, 1), features=LSE))
    q, k, v = (x[None] for x in trial.qkv)
    assert_accurate(invariant, q[:, -3:], k, v, causal=True, return_lse=True)
    assert names(launched) == SPLIT
    edges = [SEGMENT - 1, SEGMENT, SEGMENT + 1, 2 * SEGMENT, tokens - 1]
    assert_rows_stand_alone(invariant, trial, tokens, tokens, edges)
    assert names(launched) == WHOLE * 2 + SPLIT * 4
    rows = [tokens - 1 - 64 * back for back in range(3)]
    assert_rows_stand_alone(invariant, trial, 130, SEGMENT + 100, rows)


@pytest.mark.parametrize(
    ("layout", "queries", "features"),
    [
        pytest.param("dense", 2, ("sinks", "lse"), marks=SLOW),
        pytest.param("padded", 3, FEATURES, marks=EXHAUSTIVE),
        pytest.param("packed", 140, ("window", "sinks", "lse"), marks=EXHAUSTIVE),
    ],
)
def test_gradients_follow_from_a_merged_lse(subject, tweak, layout, queries, features):
    tweak(SEGMENT=64)
    case = Case(layout, ((queries, 150),), features=frozenset(features), window=(90, 2))
    q, k, v, keywords = case.build(subject.device)
    assert_accurate(subject, *(x.requires_grad_() for x in (q, k, v)), **keywords)


def test_a_zero_has_one_sign(invariant, tweak):
    """The first tile's numerator decays to -0, which only the longer call goes on to merge."""
    tweak(SEGMENT=64)
    q, k, v = torch.ones(3, 1, 96, 1, 16, device=invariant.device)
    k[:, :32], v[:, :32], v[:, 32:] = -100.0, -1.0, -0.0
    among_others = invariant(q[:, 63:], k, v, causal=True)[:, :1]
    alone = invariant(q[:, :1], k[:, :64], v[:, :64])
    assert same_bits(alone, among_others)
    assert not alone.any()


@pytest.fixture
def dirty_memory(monkeypatch):
    def new_dirty(like, *shape, dtype=None):
        fresh = like.new_ones(*shape, dtype=dtype)
        return fresh * (torch.nan if fresh.is_floating_point() else 2**30)

    monkeypatch.setattr(torch.Tensor, "new_empty", new_dirty)


@pytest.mark.parametrize("boundaries", [[0], [0, 0], [0, 1, 1, 2, 2]], ids=str)
@pytest.mark.parametrize("enough", [1, 512], ids=["whole", "split"])
def test_tokens_after_the_last_sequence_see_no_key(
    subject, tweak, dirty_memory, enough, boundaries
):
    tweak(SEGMENT=32, _ENOUGH_PROGRAMS=enough)
    q, sinks = subject.normal(3, 18)[0], torch.arange(18.0, device=subject.device)
    _, k, v = subject.normal(80, 1)
    ends = subject.tensor(boundaries)
    layout = {"cu_seqlens_q": ends, "cu_seqlens_k": 40 * ends}
    out, lse = subject(q, k, v, sinks=sinks, return_lse=True, **layout)
    assert out.isfinite().all()
    assert not out[boundaries[-1] :].any()
    assert (lse[:, boundaries[-1] :] == sinks[:, None]).all()


def test_bad_boundaries_keep_a_split_launch_in_bounds(interpreter, tweak, dirty_memory, launched):
    tweak(SEGMENT=32)
    x, ends = torch.ones(40, 1, 16), torch.tensor([1, 2])
    call = checked_call(x[:2], x, x, cu_seqlens_q=ends, cu_seqlens_k=torch.tensor([0, 40]))
    with interpreted(assertions=False):  # it raises IndexError at a stray address
        out, _ = attention.forward(call, invariant=True)
    assert names(launched) == SPLIT
    assert torch.equal(out[1], x[1])


def paged_step(batch, capacity, heads=32, kv_heads=8):
    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="meta")

    pages = empty(1000, 16, kv_heads, 128)
    return checked_call(
        empty(batch, heads, 128),
        pages,
        pages,
        causal=True,
        cu_seqlens_q=empty(batch + 1, dtype=torch.int32),
        max_seqlen_q=1,
        kv_lens=empty(batch, dtype=torch.int32),
        block_table=empty(batch, capacity // 16, dtype=torch.int32),
    )


@pytest.mark.parametrize("capacity", [2**15, 2**24])
@pytest.mark.parametrize("batch", [1, 4, 32])
def test_a_few_long_sequences_fill_a_gpu_in_bounded_memory(launched, batch, capacity):
    """On tensors without values, so that nothing here can depend on one."""
    with launches(90):
        attention.forward(paged_step(batch, capacity), invariant=True)
    (_, programs, _), (_, _, (parts, *_)) = launched
    assert names(launched) == SPLIT
    assert 256 <= programs <= 1024
    assert sum(math.prod(x.shape) * 4 for x in parts[1:]) <= 32 << 20


@pytest.mark.parametrize("batch", [1, 64])
def test_a_packed_step_runs_no_kernel_of_torchs(batch):
    call = paged_step(batch, 2**15)
    with launches(90), torch.profiler.profile() as profile:
        attention.forward(call, invariant=True)
    operators = {event.name for event in profile.events()}
    assert "aten::new_empty" in operators
    assert operators <= {"aten::new_empty", "aten::empty"}


@pytest.mark.parametrize(("batch", "capacity"), [(1, SEGMENT), (64, 2**15)])
def test_short_sequences_and_full_batches_take_one_kernel(launched, batch, capacity):
    with launches(90):
        attention.forward(paged_step(batch, capacity), invariant=True)
    assert names(launched) == WHOLE
