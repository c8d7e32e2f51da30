"""Wrote 78849e5-models.pickle.gz, with attnpin at that commit. Never run it with another."""

import gzip
import pickle
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import attnpin

SIZES = {"vocab_size": 16, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"intermediate_size": 8, "num_key_value_heads": 1, "head_dim": 4}
SIZES |= {"initializer_range": 0.3, "bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0}
HYBRID = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
HYBRID |= {"linear_key_head_dim": 4, "linear_value_head_dim": 4, "head_dim": 8}
HYBRID |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
IDS = torch.arange(2, 14).view(2, 6)


def model(kind, dtype=torch.float32, **settings):
    torch.manual_seed(0)
    built = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SIZES | settings))
    return attnpin.pin(built.eval().to(dtype), attnpin.Policy(invariant=True))


if __name__ == "__main__":
    from attnpin.rl.precision import keep_head_in_float32

    wide = model("llama", torch.bfloat16, tie_word_embeddings=True)
    wide.lm_head.float()
    keep_head_in_float32(wide)  # as `attach` does
    models = {
        "dense": model("llama"),
        "hybrid": model("qwen3_5_text", **HYBRID),
        "float32 head": wide,
    }
    with torch.no_grad():
        for each in models.values():
            attnpin.rollout(each, IDS, max_new_tokens=2)
        content = {name: (each, each(IDS).logits) for name, each in models.items()}
    Path(__file__).with_name("78849e5-models.pickle.gz").write_bytes(
        gzip.compress(pickle.dumps(content), mtime=0)
    )
