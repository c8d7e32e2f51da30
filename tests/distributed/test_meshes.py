"""`parallelize` under real torchrun processes. The scenarios are in support."""

import pytest
from support import faults, parallel, titan
from support.meshes import each, launch_of, on
from support.models import FAMILIES
from support.parallel import trains

from attnpin.hf.parallel.tested import SPLIT_HEADS

EACH_KIND = [
    on("tp2", trains, family="qwen3"),
    on("tp2", trains, family="gemma2", dtype="bfloat16", lora=True, checkpointed="plain"),
    on("tp3", trains, family="llama", lora=True, pin_last=True),
    on("tp4", trains, family="gpt_oss"),
    on("cp2", trains, family="gemma2", lora=True, checkpointed="reentrant"),
    on("cp3", trains, family="gpt_oss", checkpointed="plain"),
    on("ep3", trains, family="deepseek_v3", dtype="bfloat16"),
    on("ep4", trains, family="qwen3_moe"),  # which leaves one rank without an expert
    on("cp2 tp2", trains, family="qwen3_moe"),
    on("dp2 tp2", trains, family="deepseek_v3", checkpointed="plain"),
    on("dp2 cp2", trains, family="qwen3", lora=True),
    on("cp4", parallel.packs, family="mistral"),
    on("cp2 ep2", parallel.packs, family="qwen3_moe"),
    on("cp2 tp2", parallel.works_unpinned, family="gpt_oss"),
    on("cp2", parallel.keeps_a_cache_if_asked),
    on("tp2", parallel.all_reduce_differs),
    on("tp3", parallel.all_reduce_differs),
    on("tp4", parallel.all_reduce_differs),
    on("tp3", parallel.holds_its_share, family="qwen3_moe"),
    on("dp2 tp2", parallel.holds_its_share, family="llama"),
    on("cp4", parallel.holds_its_share_of_activations),
    on("dp2 tp2", parallel.moves_between_meshes, to="cp2 ep2", family="qwen3_moe"),
    on("cp2 tp2", parallel.fills_in_a_meta_model),
    on("dp2 tp2", parallel.trains_a_float32_head),
    on("tp2", parallel.encodes),
    on("tp2", parallel.as_one_process, model_type="qwen3_next"),
    on("cp2", parallel.as_one_process, model_type="nemotron_h"),
    on("dp4", titan.invariant_under_fsdp, family="llama3"),
    on("dp4", titan.invariant_under_fsdp, family="qwen3"),
    on("tp3", parallel.serves_an_engine, family="qwen3_moe"),
    on("tp2", parallel.copies_and_shares),
    on("dp2 tp2", parallel.disagreement_is_an_error),
    on("tp3", parallel.refuses),
    on("dp2", faults.stays_sharded),
    on("dp2", faults.has_no_rows),
    on("dp2 tp2", faults.has_no_rows),
    on("dp2", faults.one_rank_differs),
    on("tp2", faults.one_rank_differs),
    on("dp2", faults.samples_with_modules_outside_the_pass),
    on("tp2", faults.refuses_prefix_tuning),
    on("tp2", faults.replays_its_steps, family="llama"),
    on("ep2", faults.replays_its_steps, family="qwen3_moe"),
    on("cp2", faults.adds_gradients_in_buckets),
    on("tp4", parallel.moves_at_most_half_again),
]
QUICK = [scenario for scenario in EACH_KIND if scenario.ranks == 2]
FOUR = [scenario for scenario in EACH_KIND if scenario.ranks > 2]
TWO, THREE = (
    [
        on(f"{kind}{ranks}", trains, family=family, dtype=dtype)
        for family in FAMILIES
        for kind in ("tp", "cp", "ep")
        for dtype in ("float32", "bfloat16")
        if kind != "ep" or family in ("gpt_oss", "qwen3_moe", "deepseek_v3")
    ]
    for ranks in (2, 3)
)
TWO += [
    on("dp2", trains, family="qwen3_moe"),
    on("dp2", trains, family="llama", lora=True, dtype="bfloat16"),
    on("cp2", parallel.moves_between_meshes, to="dp2", family="gemma3_text"),
    on("cp2", parallel.disagreement_is_an_error),
    on("tp2", parallel.compiles_in_pieces),
    on("cp2", parallel.in_every_mode),
    on("cp2", parallel.sees_images, model_type="qwen3_vl"),
    on("cp2", parallel.sees_images, model_type="qwen2_5_vl"),
    on("tp2", parallel.sees_images, model_type="gemma4"),
    on("cp2", parallel.sees_images, model_type="gemma4"),
    on("cp2", parallel.as_one_process, model_type="zamba2"),
    on("ep2", parallel.as_one_process, model_type="llama4_text"),
    on("cp2", parallel.as_one_process, model_type="llama4_text"),
]
MORE_ON_FOUR = [
    on("dp2 cp2", parallel.sees_images, model_type="gemma3"),
    on("dp2 ep2", trains, family="qwen3_moe"),
    on("ep2 tp2", trains, family="gpt_oss"),
    on("tp3", trains, family="gpt2"),
    on("tp2", parallel.in_every_mode),
    on("tp4", parallel.refuses_transformers_own),
    on("dp2 tp2", parallel.with_fsdp_of_ones_own),
]
# A vision model's text decoder is built inside it.
MORE_ON_FOUR += [
    on(
        "tp4",
        parallel.as_one_process,
        model_type=name.removesuffix("_text") if "_vl" in name else name,
    )
    for name in sorted(SPLIT_HEADS)
]
EIGHT = [
    on("dp2 cp2 tp2", trains, family="qwen3", lora=True, checkpointed="plain"),
    on("dp2 ep2 tp2", trains, family="qwen3_moe"),
    on("tp2 cp2 ep2", trains, family="gpt_oss"),
    on("dp2 ep2 tp2", parallel.moves_between_meshes, to="dp2 tp4", family="gpt_oss"),
]


two, three = launch_of(2, __file__, "TWO"), launch_of(3, __file__, "THREE")
four, eight = launch_of(4, __file__, "FOUR"), launch_of(8, __file__, "EIGHT")
quick, more = launch_of(2, __file__, "QUICK"), launch_of(4, __file__, "MORE_ON_FOUR")


@pytest.mark.slow
@each(QUICK)
def test_each_kind_of_split(quick, scenario):
    quick.check(scenario)


@pytest.mark.exhaustive
@each(FOUR)
def test_on_up_to_four_ranks(four, scenario):
    four.check(scenario)


@pytest.mark.exhaustive
@each(TWO)
def test_on_two_ranks(two, scenario):
    two.check(scenario)


@pytest.mark.exhaustive
@each(THREE)
def test_on_three_ranks(three, scenario):
    three.check(scenario)


@pytest.mark.exhaustive
@each(MORE_ON_FOUR)
def test_more_on_four_ranks_and_each_trusted_type(more, scenario):
    more.check(scenario)


@pytest.mark.exhaustive
@each(EIGHT)
def test_on_eight_ranks(eight, scenario):
    eight.check(scenario)
