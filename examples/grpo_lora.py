"""GRPO with LoRA on SmolLM2, exactly on-policy, with a reward for short, right answers.

    pip install ".[trl]"    # in a clone
    python examples/grpo_lora.py

Every step's importance ratio is exactly 1, and every run ends with the same digest of the weights.
The reward is also measured before and after, on questions that are never trained on.
"""

import argparse
import hashlib
import os
import tempfile

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # read when huggingface_hub is imported

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

import attnpin
from attnpin.integrations.trl import attach

CAPITALS = """
    France:Paris Japan:Tokyo Italy:Rome Spain:Madrid Egypt:Cairo Russia:Moscow Greece:Athens
    Cuba:Havana Peru:Lima Kenya:Nairobi China:Beijing Norway:Oslo Poland:Warsaw Ireland:Dublin
    Austria:Vienna Iran:Tehran Iraq:Baghdad Canada:Ottawa Chile:Santiago Sweden:Stockholm
    Finland:Helsinki Hungary:Budapest Thailand:Bangkok Belgium:Brussels Germany:Berlin
    Portugal:Lisbon Denmark:Copenhagen Turkey:Ankara Vietnam:Hanoi Ghana:Accra Nepal:Kathmandu
    Syria:Damascus
"""
HELD_OUT = 8


def questions():
    system = {"role": "system", "content": "You are helpful."}
    rows = []
    for country, capital in (pair.split(":") for pair in CAPITALS.split()):
        user = {"role": "user", "content": f"Which city is the seat of government in {country}?"}
        rows.append({"prompt": [system, user], "answer": capital})
    return Dataset.from_list(rows[:-HELD_OUT]), Dataset.from_list(rows[-HELD_OUT:])


def directness(completions, answer, **_):
    """The share of each reply that is the right answer."""
    pairs = zip((turns[0]["content"] for turns in completions), answer, strict=True)
    return [len(right) / len(reply) if right in reply else 0.0 for reply, right in pairs]


class Report(TrainerCallback):
    def on_log(self, args, state, control, logs, **_):
        if "reward" in logs:
            print(
                f"step {state.global_step:2}  reward {logs['reward']:.3f}  "
                f"identical logprobs {logs['attnpin/identical']:.0%}  "
                f"ratio {logs['attnpin/ratio_min']!r} to {logs['attnpin/ratio_max']!r}",
                flush=True,
            )
        elif "eval_reward" in logs:
            print(f"held-out reward {logs['eval_reward']:.3f}", flush=True)


def digest(model):
    trained = (p.detach().cpu().numpy().tobytes() for p in model.parameters() if p.requires_grad)
    return hashlib.sha256(b"".join(trained)).hexdigest()


def train(options, folder, dtype, sampling):
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)
    attnpin.pin(model, attnpin.Policy(invariant=True))
    settings = GRPOConfig(
        output_dir=folder,
        max_steps=options.steps,
        learning_rate=1e-3,
        per_device_train_batch_size=16,
        per_device_eval_batch_size=32,
        num_generations=8,
        max_completion_length=16,
        use_cpu=not torch.cuda.is_available(),
        bf16=False,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        report_to="none",
        **sampling,
    )
    trained_on, held_out = questions()
    trainer = GRPOTrainer(
        model,
        reward_funcs=directness,
        args=settings,
        train_dataset=trained_on,
        eval_dataset=held_out,
        processing_class=AutoTokenizer.from_pretrained(options.model),
        peft_config=LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"),
        callbacks=[Report()],
    )
    trainer.remove_callback(PrinterCallback)
    attach(trainer)  # from here on, one logprob that differs stops the run
    trainer.evaluate()
    trainer.train()
    trainer.evaluate()
    return trainer.model


def main(dtype=torch.float32, **sampling):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--output", help="a folder for the adapter and its lock file")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = train(options, folder, dtype, sampling)
    print(f"weights {digest(model)}")
    if options.output:
        model.save_pretrained(options.output)
        attnpin.write_lock(model, os.path.join(options.output, "run.lock"))


if __name__ == "__main__":
    main()
