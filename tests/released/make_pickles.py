"""Wrote the pickles beside it, when run with attnpin at fea7476. Never run it with a later one."""

import gzip
import pickle
from pathlib import Path

import peft
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import attnpin

INVARIANT = attnpin.Policy(invariant=True)
SIZES = {"vocab_size": 16, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"initializer_range": 0.3, "bos_token_id": 1, "eos_token_id": None}
GATED = {"intermediate_size": 8, "num_key_value_heads": 1, "head_dim": 4}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 4}
IDS = torch.arange(2, 14).view(2, 6)


def model(kind, policy, **settings):
    torch.manual_seed(0)
    built = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SIZES, **settings))
    return attnpin.pin(built.eval(), policy)


def with_logits(subject):
    with torch.no_grad():
        return subject, subject(IDS).logits


adapters = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
checkpointed = model("llama", INVARIANT, **GATED)
checkpointed.gradient_checkpointing_enable()
checkpointed.disable_input_require_grads()
models = {
    "experts": with_logits(model("qwen3_moe", INVARIANT, **GATED, **EXPERTS)),
    "gpt2": with_logits(model("gpt2", INVARIANT, n_positions=64)),
    "backend only": with_logits(model("llama", "reference", **GATED)),
    "checkpointed": with_logits(checkpointed),
    "lora": with_logits(peft.get_peft_model(model("llama", INVARIANT, **GATED), adapters).eval()),
}
others = {
    "policy": attnpin.Policy(["native", "reference"], exclude="flex", invariant=True),
    "attention": attnpin.Attention(INVARIANT, causal=True, sinks=torch.nn.Parameter(torch.ones(2))),
}
for name, content in (("models", models), ("others", others)):
    Path(__file__).with_name(f"fea7476-{name}.pickle.gz").write_bytes(
        gzip.compress(pickle.dumps(content), mtime=0)
    )
