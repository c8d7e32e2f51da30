"""The file that `attnpin tune` writes, and the tiles that it can choose."""

import json
import logging

import pytest
import torch
from support import models
from support.guarantee import LINES, Sample, Trial, same_bits
from support.oracle import results
from support.tiles import attention_tile, every_product_tile, product_tile

import attnpin
from attnpin.kernels.triton import launch, primitives, product_tiles, tiles, tuned
from attnpin.kernels.triton.product_tiles import Product
from attnpin.ops import devices

HALF, CPU = torch.bfloat16, torch.device("cpu")
GPU = launch.Gpu("NVIDIA H100 80GB HBM3", (9, 0), 132)
PRODUCT = Product("linear", HALF, 1, 5, 2048, 6144, True)
CHOICES = product_tiles.choices(GPU, PRODUCT)
WINNER = list(CHOICES.tiles)[1]
SLOW, EXHAUSTIVE = pytest.mark.slow, pytest.mark.exhaustive


@pytest.fixture
def start(monkeypatch, tmp_path, caplog):
    """What a new process chooses for `PRODUCT`, and the lines that it logs."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(launch, "gpu", lambda device: GPU)
    tuned.keep(GPU, CHOICES.work, WINNER)

    def start(product=PRODUCT):
        monkeypatch.setattr(tuned, "_loaded", {})
        caplog.clear()
        with caplog.at_level(logging.WARNING, "attnpin"):
            tiles.attention_tiles(CPU, HALF, 64)
            return str(product_tiles.product_tile(CPU, product)), caplog.messages

    return start


def test_a_later_process_takes_the_winner_for_that_shape_alone(start):
    assert start() == start(PRODUCT._replace(M=16)) == (WINNER, [])
    for other in (PRODUCT._replace(M=17), PRODUCT._replace(dtype=torch.float16)):
        assert start(other) == (str(product_tiles.choices(GPU, other).default), [])


def test_a_second_run_adds_to_the_first_and_leaves_no_other_file(start):
    tuned.keep(GPU, "other work", "other tile")
    assert tuned.read(GPU).winners == {CHOICES.work: WINNER, "other work": "other tile"}
    assert list(tuned.path(GPU).parent.iterdir()) == [tuned.path(GPU)]


def test_a_failed_write_leaves_the_old_file(start, monkeypatch):
    def half_written(draft, text):
        draft.write_bytes(text[:40].encode())
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(tuned.Path, "write_text", half_written)
    with pytest.raises(OSError, match=r"No space left.*XDG_CACHE_HOME"):
        tuned.keep(GPU, "other work", "other tile")
    assert start() == (WINNER, [])
    assert list(tuned.path(GPU).parent.iterdir()) == [tuned.path(GPU)]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_saving_it_again_in_an_editor_is_no_damage(start, encoding):
    file = tuned.path(GPU)
    text = json.dumps(json.loads(file.read_text()), indent="\t", sort_keys=True)
    file.write_text(text, encoding, newline="\r\n")
    assert start() == (WINNER, [])


def rewrite(change):
    return lambda file: file.write_text(change(file.read_text()))


def with_winners(winners, gpu=GPU):
    return rewrite(lambda _: json.dumps(tuned._document(tuned._made_for(gpu), winners)))


FAULTS = {
    "missing": ("is missing", lambda file: file.unlink()),
    "a folder": ("can't be read", lambda file: (file.unlink(), file.mkdir())),
    "empty": ("is damaged", rewrite(lambda text: "")),
    "cut short": ("is damaged", rewrite(lambda text: text[:-20])),
    "a list": ("is damaged", rewrite(lambda text: f"[{text}]")),
    "deep": ("is damaged", rewrite(lambda text: "[" * 100_000)),
    "binary": ("is damaged", lambda file: file.write_bytes(b"\x80\xff\x00")),
    "edited": ("was edited", rewrite(lambda text: text.replace(WINNER, [*CHOICES.tiles][2]))),
    "not a name": ("is damaged", with_winners({CHOICES.work: [16, 64, 8, 4, 2]})),
    "another GPU": ("is stale", with_winners({CHOICES.work: WINNER}, GPU._replace(name="A100"))),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_file_means_the_defaults_and_one_line(start, fault):
    message, spoil = FAULTS[fault]
    spoil(tuned.path(GPU))
    tile, (line,) = start()
    assert tile == str(CHOICES.default) != WINNER
    assert message in line
    assert "\n" not in line


def test_other_kernels_make_it_stale_and_another_triton_has_its_own(start, monkeypatch):
    monkeypatch.setattr(tuned, "_kernels", lambda: "edited")
    assert "is stale" in start()[1][0]
    monkeypatch.setattr(tuned.triton, "__version__", "9.9")
    assert "is missing" in start()[1][0]


def test_even_a_valid_file_picks_no_tile_from_outside_the_tables(start):
    decode = tiles.choices(GPU, HALF, 64)["decode"]
    tuned.keep(GPU, CHOICES.work, str(CHOICES.default._replace(depth=8)))
    tuned.keep(GPU, decode.work, str(decode.default._replace(keys=32)))
    assert start()[0] == str(CHOICES.default)
    assert tiles.attention_tiles(CPU, HALF, 64)["decode"] == decode.default


@pytest.mark.parametrize("capability", [(8, 0), (8, 9), (9, 0), (10, 0), (12, 0)], ids=str)
@pytest.mark.parametrize("dtype", [HALF, torch.float32], ids=str)
def test_no_choice_moves_a_term_to_another_sum(capability, dtype):
    assert all(tile.depth % 16 == 0 for tile in every_product_tile(capability, dtype))
    for block in (64, 128, 256):
        for choices in tiles.choices(GPU._replace(capability=capability), dtype, block).values():
            assert {tile[:2] for tile in choices.tiles.values()} == {choices.default[:2]}


@SLOW
def test_a_forward_tile_of_another_height_would_change_bits(subject, monkeypatch):
    """Which is why tuning leaves heights alone."""
    qkv = [x.half() for x in subject.normal(1, 140, 1)]
    expected = subject(*qkv, window_size=(20, 0), return_lse=True)[1]
    choices = tiles.choices(launch.gpu(qkv[0].device), torch.float16, qkv[0].shape[-1])["prefill"]
    monkeypatch.setitem(choices.tiles, "shorter", choices.default._replace(queries=64))
    with attention_tile(qkv[0].device, torch.float16, qkv[0].shape[-1], "prefill", "shorter"):
        assert not same_bits(subject(*qkv, window_size=(20, 0), return_lse=True)[1], expected)


def attention_choices():
    """The interpreter ignores warps and stages, so only a GPU can tell these apart."""
    for stage, choices in tiles.choices(GPU, torch.float16, 64).items():
        for number, tile in enumerate(list(choices.tiles)[1:]):
            marks = SLOW if (stage, number) == ("decode", 0) else EXHAUSTIVE
            yield pytest.param(stage, tile, marks=marks)


@pytest.mark.parametrize(("stage", "tile"), list(attention_choices()))
def test_an_attention_tile_keeps_the_bits_and_the_guarantee(invariant, stage, tile):
    trial = Trial(
        invariant, Sample(132 if stage == "prefill" else 20, 9, torch.float16, 16, (1, 1))
    )
    device, qkv = trial.q.device, [x[None].requires_grad_() for x in trial.qkv]
    if tile not in tiles.choices(launch.gpu(device), torch.float16, 16)[stage].tiles:
        pytest.skip("it is another GPU's")
    expected = results(invariant, *qkv, causal=True)
    trial.alone = trial.run(*qkv)
    with attention_tile(device, torch.float16, 16, stage, tile):
        assert str(tiles.attention_tiles(device, torch.float16, 16)[stage]) == tile
        found = results(invariant, *qkv, causal=True)
        assert all(same_bits(found[name], expected[name]) for name in expected)
        for line in LINES:
            if device.type == "cuda" or line.__name__ in (
                "packing",
                "decoding_and_chunked_prefill",
            ):
                line(trial)


def model_tiles():
    for capability, dtype in [((9, 0), HALF), ((8, 0), HALF), ((9, 0), torch.float32)]:
        for tile in every_product_tile(capability, dtype):
            yield pytest.param(capability, dtype, tile, id=f"sm{capability[0]}-{dtype}-{tile}")


@EXHAUSTIVE
@pytest.mark.parametrize(("capability", "dtype", "tile"), list(model_tiles()))
def test_training_on_any_tile_equals_untuned_sampling(device, capability, dtype, tile, monkeypatch):
    if tile not in every_product_tile(launch.capability(torch.device(device)), dtype):
        pytest.skip("it is another GPU's")
    monkeypatch.setattr(devices, "primitives", lambda x: primitives)
    sizes = {"num_hidden_layers": 1, "hidden_size": 32, "num_experts": 3, "num_attention_heads": 2}
    model = models.tiny("qwen3_moe", dtype, **sizes).to(device)
    attnpin.pin(model, attnpin.Policy("triton", invariant=True))
    rows, sampled = models.sample(model, [row.to(device) for row in models.sequences(3, 1)], 2)
    with product_tile(tile):
        assert torch.equal(models.rescore(model, rows, 2).float(), sampled)
