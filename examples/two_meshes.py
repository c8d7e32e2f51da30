"""Train on one mesh while vLLM samples on another, exactly on-policy.

In one terminal, a sampler with three-way tensor parallelism:

    ATTNPIN_VLLM=1 VLLM_SERVER_DEV_MODE=1 vllm serve HuggingFaceTB/SmolLM2-135M-Instruct \\
        --host 127.0.0.1 --dtype bfloat16 --max-model-len 256 --tensor-parallel-size 3 \\
        --logprobs-mode processed_logprobs --generation-config vllm

In another, a trainer with FSDP2 and context parallelism:

    torchrun --nproc-per-node 4 examples/two_meshes.py --mesh dp=2,cp=2

The reward is for short answers. Every step's logprobs have the sampler's bits, or the run stops.
"""

import argparse
import json
import os
import urllib.request

import torch
from peft import LoraConfig, get_peft_model
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

import attnpin
from attnpin.integrations.vllm import update_weights

THINGS = ["the sky", "grass", "a banana", "snow"]
SAMPLES, TEMPERATURE = 4, 0.9


def complete(options, prompt, seed):
    """The server's completions of one prompt, each as its tokens, their logprobs and its text."""
    request = {
        "model": options.model,
        "prompt": prompt,
        "n": SAMPLES,
        "max_tokens": options.tokens,
        "temperature": TEMPERATURE,
        "seed": seed,
        "logprobs": 0,
        "return_token_ids": True,
    }
    url, headers = f"{options.server}/v1/completions", {"Content-Type": "application/json"}
    body = json.dumps(request).encode()
    with urllib.request.urlopen(urllib.request.Request(url, body, headers)) as response:
        choices = json.load(response)["choices"]
    return [(c["token_ids"], c["logprobs"]["token_logprobs"], c["text"]) for c in choices]


def train_on(model, prompt, completions, device):
    """Adds one prompt's policy gradient. Returns its tokens, those that differ, and its reward."""
    tokens, logprobs, texts = zip(*completions, strict=True)
    rows = [torch.tensor(prompt + new, device=device) for new in tokens]
    ids = pad_sequence(rows, batch_first=True)
    real = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
    drawn = real.bool() & (torch.arange(ids.shape[1], device=device) >= len(prompt))
    scored = attnpin.score(model, ids, real, temperature=TEMPERATURE, completion_mask=drawn)
    sampled = torch.tensor([value for row in logprobs for value in row], device=device)

    rewards = torch.tensor([-float(len(text)) for text in texts], device=device)
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
    (-(advantages[:, None] * scored).sum() / drawn.sum()).backward()
    return torch.stack([drawn.sum(), (scored[drawn] != sampled).sum(), rewards.mean()])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--server", default="http://127.0.0.1:8000")
    parser.add_argument("--mesh", required=True, help="such as dp=2,cp=2")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=24, help="the most in a completion")
    options = parser.parse_args()
    sizes = {name: int(n) for name, n in (part.split("=") for part in options.mesh.split(","))}
    replicas = sizes.get("dp", 1)
    if len(THINGS) % replicas:
        parser.error(f"dp must divide {len(THINGS)}, the number of prompts")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group("nccl" if device == "cuda" else "gloo")
    mesh = init_device_mesh(device, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    first = distributed.get_rank() == 0
    replica = mesh.get_local_rank("dp") if "dp" in sizes else 0

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)
    model = get_peft_model(model, LoraConfig(r=8, target_modules="all-linear"))
    attnpin.pin(model, attnpin.Policy(invariant=True))
    attnpin.parallelize(model, mesh)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    chats = [[{"role": "user", "content": f"What color is {thing}?"}] for thing in THINGS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]

    for step in range(1, options.steps + 1):
        update_weights(options.server if first else None, model, adapters_only=step > 1)
        groups = [complete(options, prompt, step) if first else None for prompt in prompts]
        distributed.broadcast_object_list(groups)
        # The ranks of one replica take the same prompts.
        mine = list(zip(prompts, groups, strict=True))[replica::replicas]
        totals = sum(train_on(model, prompt, group, device) for prompt, group in mine)
        distributed.all_reduce(totals)
        tokens, differing, reward = (totals * replicas / mesh.size()).tolist()
        if differing:
            raise SystemExit(f"{differing:.0f} of {tokens:.0f} logprobs differ from the sampler's")
        if first:
            reward /= len(prompts)
            print(f"step {step}  reward {reward:6.1f}  all {tokens:.0f} logprobs equal", flush=True)
        optimizer.step()
        optimizer.zero_grad()
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
