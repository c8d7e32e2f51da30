"""Train in Megatron while vLLM samples, with an importance ratio of exactly 1.

In one terminal, a sampler:

    ATTNPIN_VLLM=1 VLLM_SERVER_DEV_MODE=1 vllm serve HuggingFaceTB/SmolLM2-135M-Instruct \\
        --host 127.0.0.1 --dtype bfloat16 --max-model-len 256 \\
        --logprobs-mode processed_logprobs --generation-config vllm

In another, a pipeline of two stages. On CPUs, put tests/support/without_cuda.py before this file.

    torchrun --nproc-per-node 2 examples/megatron_vllm.py --pp 2

The reward is for short answers. Every step's logprobs have the sampler's bits, or the run stops.
"""

import argparse
import json
import os
import urllib.request
from functools import partial

import torch
from megatron.core import distributed as parallel
from megatron.core import parallel_state, tensor_parallel
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import distributed
from transformers import AutoModelForCausalLM, AutoTokenizer

import attnpin
from attnpin.integrations.megatron import from_transformers
from attnpin.integrations.vllm import update_weights

THINGS = ["the sky", "grass", "a banana", "snow"]
SAMPLES, TEMPERATURE = 4, 0.9


def sample(options, prompt, seed, length):
    """One prompt's micro-batch. Each slot has its token, and what the sampler drew after it."""
    request = {"model": options.model, "prompt": prompt, "n": SAMPLES, "seed": seed, "logprobs": 0}
    request |= {"max_tokens": options.tokens, "temperature": TEMPERATURE, "return_token_ids": True}
    url, headers = f"{options.server}/v1/completions", {"Content-Type": "application/json"}
    body = json.dumps(request).encode()
    with urllib.request.urlopen(urllib.request.Request(url, body, headers)) as response:
        choices = json.load(response)["choices"]
    ids = torch.zeros(SAMPLES, length, dtype=torch.long)
    sampled = torch.full((SAMPLES, length), torch.nan)
    for row, choice in enumerate(choices):
        end = len(prompt) + len(choice["token_ids"])
        ids[row, :end] = torch.tensor(prompt + choice["token_ids"])
        sampled[row, len(prompt) - 1 : end - 1] = torch.tensor(choice["logprobs"]["token_logprobs"])
    return ids, sampled, torch.tensor([-float(len(choice["text"])) for choice in choices])


def forward_step(batches, model):
    ids, sampled, rewards = (x.to(next(model.parameters()).device) for x in next(batches))
    return model(ids, None, None), partial(policy_loss, ids.roll(-1, 1), sampled, rewards)


def policy_loss(tokens, sampled, rewards, logits):
    """Called on the last stage, with this rank's part of the vocabulary."""
    drawn = ~sampled.isnan()
    scored = attnpin.logprobs(logits, tokens, temperature=TEMPERATURE)[drawn]
    if not torch.equal(scored, sampled[drawn]):
        raise SystemExit(f"{(scored != sampled[drawn]).sum()} logprobs differ from the sampler's")
    ratios = (scored - sampled[drawn]).exp()
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
    return -(advantages[:, None].expand_as(drawn)[drawn] * ratios).mean(), ratios.detach()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--server", default="http://127.0.0.1:8000")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=24, help="the most in a completion")
    for name, kind in {"tp": "tensor", "pp": "pipeline", "ep": "expert"}.items():
        parser.add_argument(f"--{name}", type=int, default=1, help=f"{kind} parallelism")
    options = parser.parse_args()

    if on_gpu := torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group("nccl" if on_gpu else "gloo")
    parallel_state.initialize_model_parallel(
        options.tp, options.pp, expert_model_parallel_size=options.ep
    )
    if on_gpu:
        tensor_parallel.model_parallel_cuda_manual_seed(0)
    replicas, rank = parallel_state.get_data_parallel_group(), distributed.get_rank()
    if len(THINGS) % replicas.size():
        parser.error(f"the number of replicas must divide {len(THINGS)}, that of the prompts")

    model = from_transformers(
        AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16),
        sequence_parallel=options.tp > 1,
        finalize_model_grads_func=parallel.finalize_model_grads,
    )
    attnpin.pin(model, attnpin.Policy(invariant=True))
    sharded = {"use_distributed_optimizer": True}
    buffers = parallel.DistributedDataParallelConfig(grad_reduce_in_fp32=True, **sharded)
    model = parallel.DistributedDataParallel(model.config, buffers, model)
    adam = OptimizerConfig(lr=2e-5, bf16=True, params_dtype=torch.bfloat16, **sharded)
    optimizer = get_megatron_optimizer(adam, [model])

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    chats = [[{"role": "user", "content": f"What color is {thing}?"}] for thing in THINGS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    length = max(map(len, prompts)) + options.tokens
    length += -length % options.tp

    for step in range(1, options.steps + 1):
        update_weights(options.server if rank == 0 else None, model)
        batches = [sample(options, x, step, length) if rank == 0 else None for x in prompts]
        distributed.broadcast_object_list(batches)
        own = batches[replicas.rank() :: replicas.size()]
        model.zero_grad_buffer()
        optimizer.zero_grad()
        ratios = get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=iter(own),
            model=model,
            num_microbatches=len(own),
            seq_length=length,
            micro_batch_size=SAMPLES,
        )
        _, norm, _ = optimizer.step()
        if rank == distributed.get_world_size() - 1:
            ratios, reward = torch.cat(ratios), torch.cat([x[2] for x in batches]).mean()
            print(
                f"step {step}  reward {reward:6.1f}  gradient {float(norm):.3f}  "
                f"{len(ratios)} ratios from {ratios.min().item()} to {ratios.max().item()}",
                flush=True,
            )
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
