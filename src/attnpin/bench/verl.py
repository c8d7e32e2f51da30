"""What verl saves by not recomputing old logprobs: python -m attnpin.bench.verl MODEL

One of verl's workers, outside Ray. `rollout` stands in for vLLM, whose bits it has.
"""

import os
import tempfile
from typing import Annotated, Any

import torch
import typer
from transformers import AutoModelForCausalLM

import attnpin
from attnpin.bench.timing import interleave
from attnpin.integrations.verl.cpu.launching import VARIABLES

PROMPTS, SAMPLES, PROMPT_TOKENS, NEW_TOKENS = 1, 4, 16, 32


def actor_for(model: str, folder: str) -> Any:
    os.environ.update({} if torch.cuda.device_count() else VARIABLES)
    os.environ.update(RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    os.environ["DIST_INIT_METHOD"] = f"file://{folder}/store"
    import hydra

    from attnpin.integrations.verl.workers import ActorWorker

    # With no learning rate the weights stay the sampler's, so each round runs the check too.
    settings = "actor.strategy=fsdp2 actor.use_dynamic_bsz=True actor.optim.lr=0 rollout.name=vllm"
    overrides = [f"actor_rollout_ref.{x}" for x in (f"model.path={model}", *settings.split())]
    with hydra.initialize_config_module("verl.trainer.config", version_base=None):
        worker = ActorWorker(hydra.compose("ppo_trainer", overrides).actor_rollout_ref, "actor")
    worker.init_model()
    return worker


def batch_of(drawn: Any, **settings: Any) -> Any:
    from verl.utils.tensordict_utils import get_tensordict

    ids_BS, logprobs_BN = drawn.input_ids, drawn.logprobs[:, PROMPT_TOKENS:]
    prompts_BP, responses_BN = ids_BS.split([PROMPT_TOKENS, NEW_TOKENS], 1)
    fields = {"input_ids": ids_BS, "prompts": prompts_BP, "responses": responses_BN}
    fields |= dict.fromkeys(("loss_mask", "response_mask"), torch.ones_like(responses_BN))
    fields |= dict.fromkeys(("rollout_log_probs", "old_log_probs", "advantages"), logprobs_BN)
    fields = {
        k: torch.nested.as_nested_tensor(list(x), layout=torch.jagged) for k, x in fields.items()
    }
    settings |= dict.fromkeys(("global_batch_size", "mini_batch_size"), len(ids_BS))
    return get_tensordict(
        fields | {"extra_fields": [{}] * len(ids_BS)}, {"temperature": 1.0} | settings
    )


def main(
    model: Annotated[str, typer.Argument()] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    seconds: float = 40,
) -> None:
    device = "cuda" if torch.cuda.device_count() else "cpu"
    sampler = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16).to(device)
    sampler.generation_config = type(sampler.generation_config)(pad_token_id=0)
    attnpin.pin(sampler, attnpin.Policy(invariant=True))
    with tempfile.TemporaryDirectory() as folder:
        worker = actor_for(model, folder)
        engine = worker.actor.engine
        prompts_BP = torch.arange(PROMPTS * PROMPT_TOKENS, device=device).view(PROMPTS, -1) + 3
        sizes: Any = {"max_new_tokens": NEW_TOKENS, "num_return_sequences": SAMPLES}
        drawn = attnpin.rollout(sampler, prompts_BP, banned_tokens=engine.banned, **sizes)

        def train(recompute: bool) -> None:
            engine.note_sent(0)
            if recompute:
                worker.compute_log_prob(batch_of(drawn, calculate_entropy=True, compute_loss=False))
            worker.update_actor(batch_of(drawn))

        timings = interleave(
            {"recomputed": lambda: train(True), "skipped": lambda: train(False)}, seconds
        )
    print(
        f"{model} on {device}, {torch.get_num_threads()} threads; {drawn.input_ids.numel()} tokens"
    )
    print(", ".join(f"{k} {x.median_s:.2f} s (±{x.spread:.0%})" for k, x in timings.items()))
    ratio = timings["skipped"].median_s / timings["recomputed"].median_s
    print(f"ratio {ratio:.2f}; {engine.metrics()['attnpin/identical']:.0%} of logprobs identical")


if __name__ == "__main__":
    typer.run(main)
