"""Padding, windows, caches and packed documents."""

import pytest
import torch
import transformers
from support import models
from support.models import INVARIANT, WINDOW, alone, packed, padded, pinned, sequences, tiny
from sweep.building import build
from torch.utils._python_dispatch import TorchDispatchMode

import attnpin
from attnpin.hf import masks

POLICIES = pytest.mark.parametrize("policy", [INVARIANT, "sdpa_flash"], ids=["invariant", "sdpa"])


def boundaries(rows):
    ends = torch.tensor([0, *map(len, rows)]).cumsum(0).int()
    longest = max(map(len, rows))
    keys = {"cu_seq_lens_q": ends, "cu_seq_lens_k": ends.clone()}
    return keys | {"max_length_q": longest, "max_length_k": longest}


PACKINGS = {
    "no cache": lambda rows: packed(rows) | {"use_cache": False},
    "default use_cache": packed,
    "all-ones mask": lambda rows: packed(rows) | {"attention_mask": torch.cat(rows)[None] >= 0},
    "boundaries alone": lambda rows: {"input_ids": torch.cat(rows)[None]} | boundaries(rows),
    "both": lambda rows: packed(rows) | boundaries(rows),
}


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
@pytest.mark.parametrize("packing", PACKINGS)
def test_a_packed_document_has_the_bits_it_has_alone(family, packing):
    model, rows = pinned(family), sequences(8, 8, 1, 5)
    assert torch.equal(model(**PACKINGS[packing](rows)).logits[0], alone(model, rows))


@pytest.mark.parametrize("packing", ["default use_cache", "all-ones mask", "boundaries alone"])
def test_documents_leak_in_stock_and_not_with_any_pin(packing):
    model, (first, other, second) = tiny(), sequences(8, 8, 8)

    def second_moves():
        one, two = (model(**PACKINGS[packing]([x, second])).logits[0, 8:] for x in (first, other))
        return not torch.equal(one, two)

    assert second_moves()
    attnpin.pin(model, "sdpa_flash")
    assert not second_moves()


@pytest.mark.parametrize("side", ["left", "right"])
def test_rows_may_be_both_packed_and_padded(side):
    model, rows = pinned("mistral"), sequences(7, 6, 3, 2, 4)
    groups = [packed(rows[:2]), packed(rows[2:])]
    batch = padded([group["input_ids"][0] for group in groups], side)
    positions = padded([group["position_ids"][0] for group in groups], side)["input_ids"]
    assert torch.equal(models.real_logits(model, batch, position_ids=positions), alone(model, rows))


def test_one_row_of_positions_serves_a_whole_batch():
    model, rows = pinned(), sequences(5, 3, 5, 3)
    logits = model(torch.cat(rows).view(2, 8), position_ids=packed(rows[:2])["position_ids"]).logits
    assert torch.equal(logits.flatten(0, 1), alone(model, rows))


def test_documents_that_do_not_start_at_position_zero_stay_apart():
    model, (first, second) = pinned(), sequences(3, 4)
    positions = torch.tensor([[0, 1, 2, 10, 11, 12, 13]])
    together = model(torch.cat([first, second])[None], position_ids=positions).logits[:, 3:]
    assert torch.equal(together, model(second[None], position_ids=positions[:, 3:]).logits)


def test_packed_documents_may_not_share_a_cache_with_other_tokens():
    model, rows = pinned(), sequences(4, 4)
    cache = transformers.DynamicCache()
    model(rows[0][None], None, None, cache)
    with pytest.raises(ValueError, match="can't share a cache"):
        model(torch.cat(rows)[None], None, packed(rows)["position_ids"], cache)
    cache = model(**packed(rows), return_dict=False)[1]
    with pytest.raises(ValueError, match="can't share a cache"):
        model(rows[0][None, :1], None, torch.tensor([[4]]), cache)


@pytest.mark.parametrize("ends", [[1, 8], [0, 5, 3, 8], [0, 9]])
def test_bad_boundaries_are_named(ends):
    with pytest.raises(ValueError, match=r"cu_seq_lens_q is \[.*must start at 0"):
        pinned()(sequences(8)[0][None], cu_seq_lens_q=torch.tensor(ends))


@pytest.mark.parametrize("family", ["llama", "mistral", "gpt2"])
def test_positions_come_from_the_mask(family):
    model, rows = pinned(family), sequences(9, 4)
    expected = alone(model, rows)
    assert torch.equal(models.real_logits(model, padded(rows, "left")), expected)
    holes = torch.tensor([[0, 1, 1, 0, 0, 1, 1, 1, 0, 1, 1, 1, 1], [1, 0, 0, 1, 1] + [0] * 7 + [1]])
    ids = torch.zeros_like(holes).masked_scatter(holes.bool(), torch.cat(rows))
    batch = {"input_ids": ids, "attention_mask": holes}
    assert torch.equal(models.real_logits(model, batch), expected)


def test_a_window_of_four_sees_four_keys():
    model, (row,) = pinned("mistral", num_hidden_layers=1), sequences(9)

    def last_token_sees(index):
        changed = row.clone()
        changed[index] = 1
        return not torch.equal(alone(model, [changed])[-1], alone(model, [row])[-1])

    assert [last_token_sees(-1 - back) for back in range(6)] == [True] * WINDOW + [False] * 2


CACHES = {
    "keeps every key": lambda config: transformers.DynamicCache(),
    "sliding": lambda config: transformers.DynamicCache(config=config),
    "static": lambda config: transformers.StaticCache(config=config, max_cache_len=17),
}


def in_chunks(model, batch, sizes, cache):
    logits, end = [], 0
    for size in sizes:
        end += size
        mask = batch["attention_mask"][:, :end] if "attention_mask" in batch else None
        logits.append(model(batch["input_ids"][:, end - size : end], mask, None, cache).logits)
    return torch.cat(logits, 1)


@pytest.mark.parametrize("family", ["mistral", "gpt_oss", "deepseek_v3"])
@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("sizes", [(1,) * 13, (2, 1, 5, 1, 4), (8, 5)], ids=str)
@torch.no_grad()
def test_any_chunks_into_any_cache(family, cache, sizes):
    model, rows = pinned(family), sequences(13, 6)
    batch = padded(rows, "left")
    logits = in_chunks(model, batch, sizes, CACHES[cache](model.config))
    assert torch.equal(logits[batch["attention_mask"].bool()], alone(model, rows))


@POLICIES
@torch.no_grad()
def test_unpadded_prefill_into_a_static_cache_needs_no_mask(policy):
    model, (row,) = tiny(), sequences(10)
    expected = alone(model, [row])
    cache = transformers.StaticCache(config=attnpin.pin(model, policy).config, max_cache_len=11)
    found = in_chunks(model, {"input_ids": row[None]}, (8, 1, 1), cache)[0]
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_with_chunked_prefill(cache):
    model = pinned("gemma3_text")
    models.assert_sampling_equals_training(model, prefill_chunk_size=4, cache_implementation=cache)


@pytest.mark.parametrize("keywords", [{"use_cache": False}, {"num_beams": 2}], ids=str)
def test_other_ways_to_generate_choose_stock_tokens(keywords):
    model, batch = tiny(), padded(sequences(7, 3), "left")
    expected = model.generate(**batch, max_new_tokens=5, **keywords)
    found = attnpin.pin(model, INVARIANT).generate(**batch, max_new_tokens=5, **keywords)
    assert torch.equal(found, expected)


@torch.no_grad()
def test_holes_are_refused_with_a_cache_that_drops_keys():
    model, (row,) = pinned("mistral"), sequences(9)
    mask = torch.tensor([[1, 1, 1, 1, 1, 0, 0, 1, 1]])
    batch = {"input_ids": row[None], "attention_mask": mask}
    with pytest.raises(attnpin.InvarianceError, match="padding between real tokens"):
        in_chunks(model, batch, (8, 1), CACHES["sliding"](model.config))
    whole = in_chunks(model, batch, (8, 1), CACHES["keeps every key"](model.config))
    assert torch.equal(whole[mask.bool()], alone(model, [row[mask[0].bool()]]))


class Shapes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.seen.add(tuple(getattr(result, "shape", ())))
        return result


@pytest.mark.parametrize("batch", [padded(sequences(37, 20)), packed(sequences(17, 20))])
def test_no_square_mask_is_built(batch):
    def builds_one(model):
        with Shapes() as shapes:
            model(**batch, use_cache=False)
        return any(shape.count(37) > 1 for shape in shapes.seen)

    assert builds_one(tiny("gemma2"))
    assert not builds_one(pinned("gemma2"))


def test_a_mask_of_all_ones_takes_the_dense_layout():
    with attnpin.record() as calls:
        pinned()(**padded(sequences(5, 5)))
    assert {call.request.layout for call in calls} == {"dense"}


@pytest.mark.parametrize("family", ["mistral", "bert"])
@torch.no_grad()
def test_a_kernel_without_masks_is_given_boundaries_worked_out_once(family, monkeypatch):
    model, batch = pinned(family), padded(sequences(9, 4), "left")
    real = batch["attention_mask"].bool()
    expected = model(**batch)[0][real]
    made, one_per_row = [], masks.one_per_row
    monkeypatch.setattr(masks, "_unpads", lambda *_: True)
    monkeypatch.setattr(masks, "one_per_row", lambda mask: made.append(1) or one_per_row(mask))
    with attnpin.record() as calls:
        assert torch.equal(model(**batch)[0][real], expected)
    assert [call.request.layout for call in calls] == ["packed"] * 2
    assert len(made) == 1
    if family == "mistral":
        models.assert_sampling_equals_training(model)
        models.assert_sampling_equals_training(model, cache_implementation="static")


@POLICIES
@pytest.mark.parametrize("additive", [False, True])
def test_the_callers_own_dense_mask_is_honoured(policy, additive):
    model, (row,) = tiny(), sequences(6)
    visible = torch.ones(6, 6).tril().bool()
    visible[:3, :3] = True  # a prefix that sees itself both ways
    bias = torch.zeros(1, 1, 6, 6).masked_fill(~visible, torch.finfo(torch.float32).min)
    expected = model(row[None], bias).logits
    found = attnpin.pin(model, policy)(row[None], bias if additive else visible[None, None]).logits
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "changes", "keywords"),
    [
        ("llama", {}, {"is_causal": False}),
        ("gemma3_text", {"use_bidirectional_attention": True}, {}),
        ("llama4_text", {"attention_chunk_size": 4, "intermediate_size_mlp": 32}, {}),
    ],
    ids=["not causal", "two-sided window", "chunked"],
)
def test_other_patterns_agree_with_stock(family, changes, keywords):
    model, batch = tiny(family, **changes), padded(sequences(11, 7))
    expected = models.real_logits(model, batch, **keywords)
    found = models.real_logits(attnpin.pin(model, "native"), batch, **keywords)
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-4)


def greedy_logits(model, row, cache=None):
    options = {"output_logits": True, "return_dict_in_generate": True, "past_key_values": cache}
    output = model.generate(row[None], min_new_tokens=3, max_new_tokens=3, **options)
    return output.sequences, torch.cat(output.logits)


def test_a_full_mask_that_no_layer_uses_is_no_objection_to_a_sliding_cache():
    model = attnpin.pin(build("ministral", layer_types=["sliding_attention"] * 2), INVARIANT)
    ids, sampled = greedy_logits(model, sequences(3 * model.config.sliding_window)[0])
    assert torch.equal(sampled, model(ids).logits[0, -4:-1])


def test_a_cache_that_drops_keys_is_refused_by_layers_that_see_them_all():
    cache = transformers.DynamicCache(config=tiny("mistral").config)
    with pytest.raises(attnpin.InvarianceError, match="has dropped keys"):
        greedy_logits(pinned("llama"), sequences(3 * WINDOW)[0], cache)
