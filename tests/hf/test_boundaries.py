"""However documents are stated, and whatever lies between, they stay apart or the pass fails."""

import pytest
import torch
import transformers
from support.models import INVARIANT, alone, packed, padded, pinned, real_logits, sequences, tiny
from sweep.building import build

import attnpin

ROWS = sequences(5, 11, 1, 7)
IDS, POSITIONS = packed(ROWS).values()
NUMBERS = (POSITIONS == 0).cumsum(1)
ENDS = torch.tensor([0, 5, 16, 17, 24])
STATED = {
    "position_ids": {"position_ids": POSITIONS},
    "position_ids and a mask": {"position_ids": POSITIONS, "attention_mask": IDS > 0},
    "cu_seq_lens": {"cu_seq_lens_q": ENDS, "cu_seq_lens_k": ENDS},
    "seq_idx": {"seq_idx": NUMBERS.int() - 1},
    "a numbered mask": {"attention_mask": NUMBERS},
    "half by each of two ways": {"seq_idx": NUMBERS // 3, "cu_seq_lens_q": ENDS[[0, 1, 3, 4]]},
}


@pytest.mark.parametrize("way", STATED)
@pytest.mark.parametrize("kind", ["llama", "qwen3_vl", "gemma4", "llama4_text", "deepseek_v32"])
def test_a_document_has_the_bits_it_has_alone(kind, way):
    model = attnpin.pin(build(kind), INVARIANT)
    assert torch.equal(model(IDS, **STATED[way]).logits[0], alone(model, ROWS))


@pytest.mark.parametrize("axes", [3, 4])
@pytest.mark.parametrize("policy", [INVARIANT, "native"], ids=["invariant", "backend"])
def test_positions_with_a_row_for_each_axis(axes, policy):
    model = attnpin.pin(build("qwen3_vl"), policy)
    found = model(IDS, position_ids=POSITIONS.expand(axes, 1, -1), use_cache=False).logits[0]
    margin = 0 if policy is INVARIANT else 1e-4
    torch.testing.assert_close(found, alone(model, ROWS), atol=margin, rtol=0)


def test_a_numbered_mask_may_have_padding():
    model, numbers = pinned(), torch.tensor([[1, 1, 2, 2, 2, 0], [0, 1, 1, 1, 2, 2]])
    ids = torch.cat(sequences(12)).view(2, 6)
    expected = alone(model, ids[numbers > 0].split([2, 3, 3, 2]))
    assert torch.equal(model(ids, numbers).logits[numbers > 0], expected)


def test_stated_boundaries_hold_beside_a_dense_mask():
    model, triangle = pinned(), torch.ones(1, 1, 24, 24, dtype=torch.bool).tril()
    assert torch.equal(model(IDS, triangle, cu_seq_lens_q=ENDS).logits[0], alone(model, ROWS))


@pytest.mark.parametrize("policy", [INVARIANT, "native"], ids=["invariant", "backend"])
def test_a_layer_that_drops_keywords_is_refused(policy):
    model = attnpin.pin(tiny(), policy)
    layer, kept = model.model.layers[1], ("attention_mask", "position_embeddings")
    inner = layer.forward
    layer.forward = lambda x, **keywords: inner(x, **{key: keywords[key] for key in kept})
    model(IDS, use_cache=False)
    with pytest.raises(ValueError, match="doesn't pass its keywords on to LlamaAttention"):
        model(IDS, position_ids=POSITIONS, use_cache=False)


HOLE = (torch.arange(24) != 9)[None]


@pytest.mark.parametrize("kind", ["lfm2", "qwen3_5_text", "recurrent_gemma"])
@pytest.mark.parametrize(
    "keywords",
    [*STATED.values(), {"attention_mask": HOLE}, {"attention_mask": HOLE.expand(1, 1, 24, 24)}],
    ids=[*STATED, "a hole", "a dense mask"],
)
def test_a_stock_mixer_is_given_neither_documents_nor_holes(kind, keywords):
    model = attnpin.pin(build(kind), "native")
    model(**padded(ROWS, "left"), use_cache=False)
    with pytest.raises(ValueError, match="tokens without attention"):
        model(IDS, **keywords, use_cache=False)


def test_an_indexer_that_is_not_known_takes_padding_on_the_left_only():
    model = attnpin.pin(build("kolibri1_1"), "native")
    model(**padded(ROWS, "left"))
    with pytest.raises(ValueError, match="padding after a row's tokens"):
        attnpin.score(model, **padded(ROWS, "left"))


def test_an_indexer_takes_documents_in_one_row_only():
    model = attnpin.pin(build("deepseek_v32"), INVARIANT)
    with pytest.raises(ValueError, match="one row, unpadded"):
        model(IDS.repeat(2, 1), position_ids=POSITIONS)


@torch.no_grad()
def token_by_token(model, positions, masked):
    cache, steps = transformers.DynamicCache(), []
    for n in range(positions.shape[1]):
        mask = torch.ones(1, n + 1, dtype=torch.long) if masked else None
        steps.append(model(IDS[:, n, None], mask, positions[:, n, None], cache).logits)
    return torch.cat(steps, 1)


@pytest.mark.parametrize(
    ("positions", "masked"),
    [([0, 0, 1], True), ([9, 10, 10], True), ([0, 1, 0], False)],
    ids=["repeated", "repeated, from an offset", "restarted"],
)
def test_decoding_refuses_what_one_pass_would_read_as_a_new_document(positions, masked):
    with pytest.raises(ValueError, match="don't carry on from those of the cached tokens"):
        token_by_token(pinned(), torch.tensor([positions]), masked)


@pytest.mark.parametrize(("positions", "masked"), [([7, 8, 9], False), ([0, 4, 5], True)])
def test_decoding_reads_other_positions_as_one_pass_does(positions, masked):
    model, positions = pinned(), torch.tensor([positions])
    whole = model(IDS[:, :3], torch.ones_like(positions) if masked else None, positions).logits
    assert torch.equal(token_by_token(model, positions, masked), whole)


def test_positions_may_jump_forward_while_decoding():
    model, positions = pinned(), torch.tensor([[0, 1, 5]])
    whole = model(IDS[:, :3], torch.ones_like(positions), positions).logits
    assert torch.equal(token_by_token(model, positions, masked=False), whole)


@pytest.mark.parametrize("kind", ["gemma4", "paligemma", "fuyu"])
def test_an_outer_model_does_not_fill_in_positions_first(kind):
    model = attnpin.pin(build(kind), INVARIANT)
    assert torch.equal(real_logits(model, padded(ROWS, "left")), alone(model, ROWS))


def test_a_model_that_counts_positions_by_its_padding_token():
    stock, model = tiny("roberta", pad_token_id=1), pinned("roberta", pad_token_id=1)
    batch = padded(ROWS, "left")  # with 0, which isn't this model's padding token
    found = model(**batch)[0][batch["attention_mask"].bool()]
    assert torch.equal(found, torch.cat([model(row[None])[0][0] for row in ROWS]))
    torch.testing.assert_close(found, torch.cat([stock(row[None])[0][0] for row in ROWS]))


def with_holes(rows):
    spread = [torch.stack([row, row * 0], 1).flatten() for row in rows]
    ids = padded(spread, "left")["input_ids"]
    return {"input_ids": ids, "attention_mask": (ids > 0).long()}


def test_a_window_that_the_model_composes_counts_real_tokens():
    model, batch = attnpin.pin(build("gemma3"), INVARIANT), with_holes(ROWS)
    found = real_logits(model, batch, token_type_ids=torch.zeros_like(batch["input_ids"]))
    assert torch.equal(found, alone(model, ROWS))


@pytest.mark.parametrize("policy", [INVARIANT, "native"], ids=["invariant", "backend"])
def test_chunks_and_temperatures_count_real_tokens(policy):
    stock, batch = build("llama4_text", floor_scale=3), with_holes(ROWS)
    model = attnpin.pin(build("llama4_text", floor_scale=3), policy)
    positions = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)
    with attnpin.record() as calls:
        found = real_logits(model, batch, position_ids=positions)
    assert not any(call.request.mask for call in calls)
    torch.testing.assert_close(found, alone(stock, ROWS), atol=1e-4, rtol=0)
    assert torch.equal(alone(attnpin.unpin(model), ROWS), alone(stock, ROWS))
