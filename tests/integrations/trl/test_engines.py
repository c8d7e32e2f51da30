import contextlib
from types import SimpleNamespace

import pytest
import requests
import torch
from support.engines import saved
from support.isolation import isolated
from support.models import VOCABULARY
from support.serving import server
from support.training import grpo_trainer, logged, train_exactly

import attnpin

pytestmark = pytest.mark.slow
LORA = {"target_modules": "all-linear"}
BANS = {"suppress_tokens": list(range(50, 90)), "logit_bias": {7: -100}, "min_tokens": 3}


@contextlib.contextmanager
def trainer_for(model, folder, lora=None, **changes):
    from accelerate.state import AcceleratorState

    settings = {"use_vllm": True, "vllm_mode": "colocate", "vllm_max_model_length": 32}
    trainer = grpo_trainer(model, folder, lora, **{"max_steps": 3} | settings | changes)
    try:
        yield trainer
    finally:
        if trainer.vllm_generation.mode == "colocate":
            trainer.vllm_generation.llm.llm_engine.engine_core.shutdown()
        AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize(
    ("dtype", "lora", "changes"),
    [
        (torch.float32, None, {}),
        (torch.bfloat16, LORA, {"bf16": True, "top_p": 0.8, "top_k": 90, "beta": 0.1}),
        (torch.bfloat16, None, {"bf16": True, "cast_lm_head_to_fp32": True}),
        (torch.float32, LORA, {"kind": "RLOO"}),
        pytest.param(
            torch.float32, None, {"generation_kwargs": BANS}, marks=pytest.mark.exhaustive
        ),
    ],
    ids=["whole weights", "LoRA, autocast and top-p", "float32 head", "RLOO", "bans"],
)
@isolated
def test_colocated(tmp_path, dtype, lora, changes):
    with trainer_for(saved(tmp_path, dtype=dtype), tmp_path, lora, **changes) as trainer:
        train_exactly(trainer)


@isolated
def test_float32_master_weights_all_move_at_trls_own_rate(tmp_path):
    model = saved(tmp_path, dtype=torch.bfloat16).float()
    before = model.lm_head.weight.clone()
    with trainer_for(model, tmp_path, bf16=True, learning_rate=1e-6) as trainer:
        train_exactly(trainer)
    assert (model.lm_head.weight != before).float().mean() > 0.9


@isolated
def test_the_engine_gets_the_best_checkpoint_that_is_loaded_at_the_end(tmp_path):
    with trainer_for(saved(tmp_path), tmp_path, LORA, per_device_eval_batch_size=4) as trainer:
        trainer.args.save_strategy, trainer.args.save_steps = "steps", 1
        train_exactly(trainer)
        held_out = trainer.train_dataset.select(range(2))
        trainer.evaluate(held_out)
        trainer.state.best_model_checkpoint = str(tmp_path / "checkpoint-1")
        trainer._load_best_model()
        assert trainer.evaluate(held_out)["eval_attnpin/identical"] == 1


@isolated
def test_the_control_with_trls_own_merged_weights_fails(tmp_path):
    from attnpin.integrations.trl import attach

    with trainer_for(saved(tmp_path), tmp_path, LORA) as trainer:
        attach(trainer)
        del trainer.vllm_generation.sync_weights
        with pytest.raises(attnpin.InvarianceError, match="At step 2"):
            trainer.train()
    assert logged(trainer, "attnpin/identical") == [1]  # while the adapters were still zero


@isolated
def test_pairings_that_cannot_match_are_refused_before_the_first_step(tmp_path):
    from attnpin.distributed.pins import policy_of
    from attnpin.integrations.trl import attach

    model = saved(tmp_path, dtype=torch.bfloat16).float()
    with trainer_for(model, tmp_path) as trainer:
        generation = trainer.vllm_generation
        with pytest.raises(ValueError, match=r"computes in torch.float32, .* bf16=True"):
            attach(trainer)
        generation.top_p = 0.5
        with pytest.raises(ValueError, match=r"top_p.*return_sampling_mask"):
            attach(trainer)
        generation.repetition_penalty = 1.1
        with pytest.raises(ValueError, match=r"repetition_penalty=1\.1"):
            attach(trainer)
        generation.llm.llm_engine.vllm_config.parallel_config.worker_cls = "vllm.Worker"
        with pytest.raises(ValueError, match="ATTNPIN_VLLM=1"):
            attach(trainer)
    assert policy_of(model) is None


@isolated
def test_a_servers_communicator_gets_the_adapters_unmerged(tmp_path):
    """NCCL is a mock here, which makes the call that vLLM's receiver would."""
    with trainer_for(saved(tmp_path), tmp_path, LORA) as trainer:
        from attnpin.integrations.trl import attach

        sampler, sent = attach(trainer)._attnpin_attachment.sampler, []
        llm = trainer.vllm_generation.llm

        def update_named_params(listed, tensors):
            tensors = list(tensors)
            assert listed == [(k, str(x.dtype)[6:], list(x.shape)) for k, x in tensors]
            llm.collective_rpc("reload_weights", args=(tensors,))
            sent.append([name for name, _ in tensors])

        client = SimpleNamespace(communicator=object(), update_named_params=update_named_params)
        sampler.generation = SimpleNamespace(mode="server", vllm_client=client)
        trainer.train()
    assert logged(trainer, "attnpin/identical") == [1, 1, 1]
    has_base = [any("lora_" not in x and x.endswith("weight") for x in names) for names in sent]
    assert has_base == [True, False, False]


@pytest.mark.exhaustive
@isolated
def test_a_server(tmp_path):
    from support.engines import loaded

    from attnpin.integrations.trl import weights_by_file

    saved(tmp_path)
    options = "--max-model-len 32 --enable-scale-out --return-sampling-mask"
    with server(tmp_path, f"{options} --kv-cache-memory-bytes {2**22}") as url:
        for lora, changes in [
            (LORA, {"top_p": 0.8, "top_k": 90}),
            (None, {"kind": "RLOO", "top_k": 9}),
            (None, {}),
        ]:
            settings = {"vllm_mode": "server", "vllm_server_base_url": url, **changes}
            with (
                weights_by_file(),
                trainer_for(loaded(tmp_path), tmp_path, lora, **settings) as trainer,
            ):
                train_exactly(trainer)
        refused = {"can't say which": {"top_p": 0.5}, "presence_penalty": {"presence_penalty": 1}}
        for words, edit in refused.items():
            body = {"prompt": [5, 6], "max_tokens": 2, "logprobs": 0, "top_k": VOCABULARY} | edit
            answer = requests.post(f"{url}/v1/completions", json=body)
            assert answer.status_code == 400
            assert words in answer.json()["error"]["message"]
