"""GRPO with LoRA on SmolLM2 in verl, exactly on-policy, with a reward for repeating one word.

    pip install "verl[vllm]==0.9.1" ".[verl]"    # in a clone
    python examples/grpo_verl.py

Arguments go to verl's `main_ppo`, after this file's own. With no GPU, it all runs on the CPU.
"""

import difflib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

WORDS = """
    apple river candle window garden silver forest pencil butter rocket mirror island tiger basket
    winter ladder orange button castle dragon lemon pillow market violin anchor planet hammer
    coffee bridge flower monkey carpet engine jacket needle saddle tunnel wallet circus desert
"""
HELD_OUT = 8
SETTINGS = """
    algorithm.adv_estimator=grpo
    data.train_batch_size=4 data.max_prompt_length=48 data.max_response_length=12 data.seed=0
    actor_rollout_ref.model.path=HuggingFaceTB/SmolLM2-135M-Instruct
    actor_rollout_ref.model.lora_rank=8
    actor_rollout_ref.model.enable_gradient_checkpointing=False
    actor_rollout_ref.actor.strategy=fsdp2
    actor_rollout_ref.actor.use_dynamic_bsz=True
    actor_rollout_ref.actor.ppo_mini_batch_size=4
    actor_rollout_ref.actor.optim.lr=1e-3
    actor_rollout_ref.rollout.name=vllm
    actor_rollout_ref.rollout.n=4
    actor_rollout_ref.rollout.tensor_model_parallel_size=1
    actor_rollout_ref.rollout.max_model_len=64
    actor_rollout_ref.rollout.max_num_seqs=16
    actor_rollout_ref.rollout.max_num_batched_tokens=512
    trainer.n_gpus_per_node=1 trainer.total_training_steps=8 trainer.test_freq=8
    trainer.logger=[console,file] trainer.resume_mode=disable
"""


def compute_score(solution_str, ground_truth, **_):
    """verl loads this file for the reward."""
    return difflib.SequenceMatcher(None, solution_str.lower(), ground_truth).ratio()


def write_prompts(path, words):
    import pandas

    system = {"role": "system", "content": "You are helpful."}
    rows = [
        {
            "prompt": [system, {"role": "user", "content": f'Repeat the word "{word}".'}],
            "reward_model": {"ground_truth": word},
            "data_source": "words",
        }
        for word in words
    ]
    pandas.DataFrame(rows).to_parquet(path)
    return path


def train(overrides, variables):
    import torch

    if torch.cuda.is_available():
        command = [sys.executable, "-m", "verl.trainer.main_ppo", *overrides]
        subprocess.run(command, env=os.environ | variables, check=True)
    else:
        from attnpin.integrations.verl.cpu.launching import main_ppo

        main_ppo(overrides, variables, check=True)


def report(log):
    for line in map(json.loads, log.read_text().splitlines()):
        figures = line["data"]
        if "critic/score/mean" in figures:
            print(
                f"step {line['step']:2}  reward {figures['critic/score/mean']:.3f}  "
                f"identical logprobs {figures['attnpin/identical']:.0%}"
            )
        if (held_out := figures.get("val-core/words/acc/mean@1")) is not None:
            print(f"held-out reward {held_out:.3f}")


def main(folder):
    words, log = WORDS.split(), folder / "log.jsonl"
    files = [
        f"data.train_files={write_prompts(folder / 'train.parquet', words[:-HELD_OUT])}",
        f"data.val_files={write_prompts(folder / 'held_out.parquet', words[-HELD_OUT:])}",
        f"reward.custom_reward_function.path={Path(__file__).resolve()}",
        f"hydra.run.dir={folder}",
    ]
    variables = {"ATTNPIN_VERL": "1", "VERL_FILE_LOGGER_PATH": str(log)}
    train([*SETTINGS.split(), *files, *sys.argv[1:]], variables)
    report(log)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
