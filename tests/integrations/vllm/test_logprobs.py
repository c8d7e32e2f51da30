import traceback
from unittest import mock

import pytest
import torch
from support.engines import (
    after_0_24,
    both_logprobs,
    compiling,
    engine,
    generate,
    is_exact,
    loaded,
    params,
    prompts,
    trainers,
)
from support.hybrids import HYBRIDS
from support.isolation import RUNNERS, isolated
from support.models import FAMILIES, INVARIANT, VOCABULARY, with_lora

import attnpin
from attnpin.compat.vllm import is_0_24

pytestmark = pytest.mark.slow
on_both_runners = pytest.mark.parametrize("runner", RUNNERS)
TEMPERATURES = [0.0, 0.7, 1.0, 1.3, 0.7]


def assert_exact_under_load(llm, model):
    """More requests than run at once, long and short. Two share a prefix with the first."""
    batch = prompts(21, 3, 9, 1, 6)
    for late in batch[2::2]:
        late["prompt_token_ids"][:0] = batch[0]["prompt_token_ids"][:13]
    settings = [
        params(temperature=t, max_tokens=3 + i, n=1 + (i == 1), prompt_logprobs=None if i else 0)
        for i, t in enumerate(TEMPERATURES)
    ]
    outputs = generate(llm, batch, settings)
    sampled, scored = both_logprobs(model, outputs, TEMPERATURES)
    assert len(sampled) == 20 + 3 + 2 * 4 + 5 + 6 + 7
    assert torch.equal(sampled, scored)
    return outputs


def cases():
    for runner in RUNNERS:
        for family in (*FAMILIES, *HYBRIDS):
            for dtype in (torch.float32, torch.bfloat16):
                cheap = dtype == torch.float32 or family in ("llama", "gpt_oss")
                if runner == "triton":
                    cheap = family in ("gemma2", "qwen3_5_text") and dtype == torch.float32
                marks = () if cheap else pytest.mark.exhaustive
                yield pytest.param(
                    runner, family, dtype, marks=marks, id=f"{runner}-{family}-{dtype}"
                )


@pytest.mark.parametrize(("runner", "family", "dtype"), list(cases()))
@isolated
def test_sampled_and_prompt_logprobs_equal_scores(tmp_path, runner, family, dtype):
    model = trainers(tmp_path, family, dtype)
    with engine(tmp_path) as llm:
        outputs = assert_exact_under_load(llm, model)
        runs = llm.collective_rpc(lambda worker: type(worker.model_runner).__name__)
    standalone = runner == "standalone" and not is_0_24()
    assert runs == ["StandaloneCPUModelRunner" if standalone else "CPUModelRunner"]
    # After 0.24, vLLM keeps no prefix for a model that has only short windows.
    if family not in HYBRIDS:  # whose pages may be longer than these prompts
        reused = any(output.num_cached_tokens for output in outputs)
        assert reused == (family != "mistral" or is_0_24())
    if dtype == torch.float32:  # the control: the stock model is close, and no more
        (plain := loaded(tmp_path)).set_attn_implementation("eager")  # SDPA may drop a softcap
        sampled, stock = both_logprobs(plain, outputs, TEMPERATURES)
        assert not torch.equal(sampled, stock)
        torch.testing.assert_close(sampled, stock, rtol=0, atol=1e-4)


@on_both_runners
@isolated
def test_preemption_changes_nothing(tmp_path, runner):
    model = trainers(tmp_path)
    with engine(
        tmp_path, num_gpu_blocks_override=8, max_model_len=24, disable_log_stats=False
    ) as llm:
        outputs = generate(llm, prompts(7, 7, 6), params(max_tokens=8))
        metrics = {metric.name: metric for metric in llm.get_metrics()}
    assert metrics["vllm:num_preemptions"].value > 0
    assert torch.equal(*both_logprobs(model, outputs))


@after_0_24
@on_both_runners
@isolated
def test_truncated_logprobs_are_normalised_over_the_candidates(tmp_path, runner):
    model = trainers(tmp_path)
    whole = {"top_k": VOCABULARY}
    settings = [
        params(temperature=0.7, top_k=3),
        params(temperature=1.2, top_p=0.6, **whole),
        params(min_p=0.3, **whole),
        params(allowed_token_ids=[5, 6, 7], min_tokens=5, stop_token_ids=[7], **whole),
    ]
    with engine(tmp_path, return_sampling_mask=True) as llm:
        outputs = generate(llm, prompts(4, 6, 3, 2), settings)
    assert torch.equal(*both_logprobs(model, outputs, [0.7, 1.2, 1, 1]))
    masks = [output.outputs[0].sampling_mask.token_ids for output in outputs]
    assert {len(kept) for kept in masks[0]} == {3}
    assert all(1 <= len(kept) < VOCABULARY for kept in masks[1] + masks[2])
    assert [sorted(kept) for kept in masks[3]] == [[5, 6]] * 5


@pytest.mark.parametrize(
    "mode", ["raw_logprobs", "processed_logprobs", pytest.param("raw_logits", marks=after_0_24)]
)
@isolated
def test_the_mode_is_honoured_for_alternatives_too(tmp_path, mode):
    model = trainers(tmp_path)
    edits = {} if mode == "processed_logprobs" else {"top_p": 0.5, "repetition_penalty": 1.5}
    settings = [params(temperature=0.5, logprobs=count, max_tokens=1, **edits) for count in (1, -1)]
    with engine(tmp_path, logprobs_mode=mode, max_logprobs=-1) as llm:
        outputs = generate(llm, prompts(5, 4), settings) + generate(llm, prompts(5, 4), settings[0])
    assert len(outputs[1].outputs[0].logprobs[0]) == VOCABULARY
    for output in outputs:
        found = output.outputs[0].logprobs[0]
        tokens = torch.tensor(list(found))
        logits = model(torch.tensor([output.prompt_token_ids])).logits[0, -1]
        temperature = 0.5 if mode == "processed_logprobs" else 1.0
        expected = attnpin.logprobs(logits.expand(len(tokens), -1), tokens, temperature=temperature)
        values = torch.tensor([entry.logprob for entry in found.values()])
        assert torch.equal(values, logits[tokens] if mode == "raw_logits" else expected)
        assert found[int(tokens[0])].rank == (logits >= logits[tokens[0]]).sum()


@isolated
def test_draws_follow_the_logprobs_and_a_seed_repeats_in_any_batch(tmp_path):
    model, count = trainers(tmp_path), 600
    with engine(
        tmp_path, max_num_seqs=128, max_num_batched_tokens=256, logprobs_mode="raw_logprobs"
    ) as llm:
        (many,) = generate(
            llm, prompts(2), params(n=count, max_tokens=1, top_k=4, temperature=0.3, seed=0)
        )
        alone = generate(llm, prompts(5), params(seed=7))[0]
        among = generate(llm, prompts(5, 9, 2), params(seed=7))[0]
        greedy, biased = generate(
            llm, prompts(2) * 2, [params(temperature=0), params(logit_bias={9: 99})]
        )
    best = model(torch.tensor([many.prompt_token_ids])).logits[0, -1].topk(4)
    drawn = torch.tensor([completion.token_ids[0] for completion in many.outputs])
    shares = (drawn[:, None] == best.indices).sum(0) / count
    assert shares.sum() == pytest.approx(1)
    torch.testing.assert_close(shares, (best.values / 0.3).softmax(0), rtol=0, atol=0.06)
    assert alone.outputs[0].token_ids == among.outputs[0].token_ids
    assert greedy.outputs[0].token_ids[0] == best.indices[0]
    assert biased.outputs[0].token_ids == [9] * 5


@pytest.mark.parametrize("tied", [False, True])
@isolated
def test_a_float32_head(tmp_path, tied):
    model = trainers(tmp_path, dtype=torch.bfloat16, tie_word_embeddings=tied)
    with engine(tmp_path, hf_overrides={"head_dtype": "float32"}) as llm:
        assert not is_exact(llm, model)
        model.lm_head.float()
        assert is_exact(llm, model)


@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3"])
@isolated
def test_a_step_is_fit_for_a_cuda_graph(tmp_path, family):
    """It reads no value on the host, and padding as vLLM's graphs add it changes nothing."""
    from torch.utils._python_dispatch import TorchDispatchMode
    from vllm.forward_context import get_forward_context

    class Reads(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags):
                caller = next(f for f in traceback.extract_stack()[-2::-1] if "/torch/" not in f[0])
                reads.add(caller.name if caller.filename == __file__ else str(caller))
            return func(*args, **kwargs or {})

    def watch(wrapper):
        def forward(input_ids, positions, **_):
            steps = get_forward_context().attn_metadata
            for name, step in steps.items():
                steps[name] = step._replace(
                    boundaries=torch.cat([step.boundaries, step.boundaries[-1:].repeat(2)]),
                    lengths_N=pad(step.lengths_N, (0, 2)),
                    pages_NP=pad(step.pages_NP, (0, 0, 0, 2)),
                    places_T=pad(step.places_T, (0, 2), value=-1),
                )
            # In inference mode, some reads would arrive under other names.
            with torch.inference_mode(False), torch.no_grad(), as_if_capturing, Reads():
                int(positions[0])  # the control
                return stock(pad(input_ids, (0, 2)), pad(positions, (0, 2)))[:-2]

        stock, wrapper.forward = wrapper.forward.forward, forward

    capturing = "transformers.utils.import_utils.is_cuda_stream_capturing"
    as_if_capturing = mock.patch(capturing, return_value=True)
    model, reads, pad = trainers(tmp_path, family), set(), torch.nn.functional.pad
    with engine(tmp_path) as llm:
        llm.apply_model(watch)
        assert is_exact(llm, model)
    assert reads == {"forward"}, reads


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_5_text"])
@isolated
def test_replayed_steps_are_exact_as_sequences_leave_and_weights_change(tmp_path, family):
    model, passes = trainers(tmp_path, family), []
    settings = [params(max_tokens=count) for count in (9, 12, 16, 16)]

    def count_passes(wrapper):
        stock = wrapper.forward.forward
        wrapper.forward.forward = lambda *args: passes.append(None) or stock(*args)

    with engine(tmp_path) as llm:
        llm.apply_model(count_passes)
        for most in (4, 1):  # a prefill, and then three steps until the first is recorded
            passes.clear()
            outputs = generate(llm, prompts(5, 2, 3, 4), settings)
            assert torch.equal(*both_logprobs(model, outputs))
            assert len(passes) == most, passes
            changed = [(name, x.detach().mul_(1.1)) for name, x in model.named_parameters()]
            llm.apply_model(lambda wrapper, changed=changed: wrapper.load_weights(changed))
            llm.reset_prefix_cache()


@isolated
def test_the_layers_of_a_step_can_share_one_key_index(tmp_path):
    from attnpin.engine import step as attention
    from attnpin.kernels.context import context

    model, calls, attend = trainers(tmp_path), [], attention.attention

    def noting(*args, **keywords):
        indices = (keywords[name] for name in ("cu_seqlens_q", "kv_lens", "block_table"))
        calls.append((context.indices, *indices))
        return attend(*args, **keywords)

    with engine(tmp_path) as llm, pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "attention", noting)
        assert is_exact(llm, model)
    first, second, next_steps = calls[:3]
    assert first[0] is not None
    assert list(map(id, first)) == list(map(id, second))
    assert first[0] is not next_steps[0]


@isolated
def test_overrides_of_the_config_reach_the_model(tmp_path):
    stock, rope = trainers(tmp_path), {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}
    with engine(tmp_path, hf_overrides={"rope_parameters": rope}) as llm:
        assert not is_exact(llm, stock)
        assert is_exact(llm, trainers(tmp_path / "other", rope_parameters=rope))


@isolated
def test_a_recurrent_state_is_started_again_after_preemption(tmp_path):
    model = trainers(tmp_path, "qwen3_5_text")
    with engine(tmp_path, disable_log_stats=False) as llm:
        llm.enqueue(prompts(7, 5), params(max_tokens=6), use_tqdm=False)
        for _ in range(3):
            llm.llm_engine.step()
        llm.reset_prefix_cache(reset_running_requests=True)
        outputs = llm.wait_for_completion(use_tqdm=False)
        metrics = {metric.name: metric for metric in llm.get_metrics()}
    assert metrics["vllm:num_preemptions"].value > 0
    assert torch.equal(*both_logprobs(model, outputs))


@pytest.mark.exhaustive
@pytest.mark.parametrize(("family", "ranks"), [("llama", 4), ("gpt_oss", 2), ("qwen3_5_text", 2)])
@isolated
def test_tensor_parallelism_equals_one_process(tmp_path, family, ranks):
    from attnpin.integrations.vllm import update_weights

    model = trainers(tmp_path, family)
    attnpin.write_lock(model, tmp_path / "run.lock")
    lock = {"attnpin": {"lock": str(tmp_path / "run.lock")}}
    with engine(tmp_path, tensor_parallel_size=ranks, additional_config=lock) as llm:
        assert_exact_under_load(llm, model)
        workers = llm.collective_rpc("attnpin_describe")
        assert [worker["cached_heads"] for worker in workers] == [[1]] * ranks  # of two
        update_weights(llm, model := with_lora(model, target_modules=["q_proj", "o_proj"]))
        assert is_exact(llm, model)


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
@compiling
@isolated
def test_vllms_compiler_keeps_the_bits(tmp_path, family):
    model = trainers(tmp_path, family, torch.bfloat16, num_hidden_layers=2)
    with engine(tmp_path, compilation_config={"mode": 3}) as llm:
        assert_exact_under_load(llm, attnpin.pin(model, INVARIANT))
