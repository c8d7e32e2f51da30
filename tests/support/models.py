"""Small random models of each family, and the ways in which tests run them."""

import contextlib
import copy
import functools

import torch
import transformers

import attnpin

INVARIANT = attnpin.Policy(invariant=True)
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = 101
WINDOW = 4

# Sizes that fill no vector evenly, and weights large enough for attention to matter.
_COMMON = {"vocab_size": VOCABULARY, "initializer_range": 0.1, "max_position_embeddings": 128}
_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
_ENCODER = {
    "hidden_size": 72,
    "intermediate_size": 104,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
_DECODER = {**_ENCODER, "num_key_value_heads": 2, "head_dim": 16}
_ALTERNATING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_SETTINGS = {
    "llama": _DECODER,
    "qwen2": _DECODER,
    "qwen3": _DECODER,
    "mistral": {**_DECODER, "sliding_window": WINDOW},
    "gemma2": {
        **_DECODER,
        **_ALTERNATING,
        "query_pre_attn_scalar": 16,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 5.0,
    },
    "gemma3_text": {**_DECODER, **_ALTERNATING, "query_pre_attn_scalar": 16},
    "gpt_oss": {
        **_DECODER,
        **_ALTERNATING,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "max_position_embeddings": 131072,
    },
    "qwen3_moe": {
        **_DECODER,
        "num_experts": 6,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 40,
        "norm_topk_prob": True,
    },
    "deepseek_v3": {
        **_ENCODER,
        "num_key_value_heads": 4,
        "first_k_dense_replace": 1,
        "n_routed_experts": 8,
        "num_experts_per_tok": 3,
        "n_group": 2,
        "topk_group": 1,
        "moe_intermediate_size": 40,
        "q_lora_rank": 24,
        "kv_lora_rank": 20,
        "qk_nope_head_dim": 12,
        "qk_rope_head_dim": 8,
        "v_head_dim": 14,
    },
    "gpt2": {
        "n_embd": 72,
        "n_layer": 2,
        "n_head": 4,
        "attn_pdrop": 0.0,
        "resid_pdrop": 0.0,
        "embd_pdrop": 0.0,
    },
    "bert": _ENCODER,
    "roberta": _ENCODER,
}
FAMILIES = [family for family in _SETTINGS if not family.endswith("bert") and family != "roberta"]


def tiny_config(family="llama", **changes):
    settings = {**_COMMON, **_TOKENS, **_SETTINGS.get(family, _DECODER), **changes}
    return transformers.AutoConfig.for_model(family, **copy.deepcopy(settings))


def tiny(family="llama", dtype=torch.float32, **changes):
    """An unpinned model in evaluation mode, with eager attention and the same weights each time."""
    auto = transformers.AutoModel if "bert" in family else transformers.AutoModelForCausalLM
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = auto.from_config(tiny_config(family, **changes), attn_implementation="eager")
        for parameter in model.parameters():
            if parameter.ndim == 1:  # norms of all ones and biases of all zeros would hide faults
                parameter.data.add_(torch.randn_like(parameter), alpha=0.1)
    return model.to(dtype).eval()


def pinned(family="llama", dtype=torch.float32, **changes):
    return attnpin.pin(tiny(family, dtype, **changes), INVARIANT)


def with_lora(model, **changes):
    """Wrap `model` with float32 adapters that are not zero, the same ones each time."""
    import peft

    settings = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False, **changes}
    config = peft.LoraConfig(fan_in_fan_out=model.config.model_type == "gpt2", **settings)
    with torch.random.fork_rng():
        torch.manual_seed(1)
        return peft.get_peft_model(model, config).eval()


def sequences(*lengths):
    generator = torch.Generator().manual_seed(2)
    return [torch.randint(2, VOCABULARY, (length,), generator=generator) for length in lengths]


def padded(rows, side="right"):
    """`input_ids` and `attention_mask`, as keywords for a model."""
    pad = functools.partial(torch.nn.utils.rnn.pad_sequence, batch_first=True, padding_side=side)
    return {"input_ids": pad(rows), "attention_mask": pad([torch.ones_like(row) for row in rows])}


def packed(rows):
    """`input_ids` and `position_ids` of one row that holds them all."""
    positions = torch.cat([torch.arange(len(row)) for row in rows])
    return {"input_ids": torch.cat(rows)[None], "position_ids": positions[None]}


def alone(model, rows):
    """The logits of every token, `[tokens, vocabulary]`, from one pass per sequence."""
    with torch.no_grad():
        return torch.cat([model(input_ids=row[None]).logits[0] for row in rows])


def real_logits(model, batch, **keywords):
    """The same from one pass over a padded batch."""
    return model(**batch, **keywords).logits[batch["attention_mask"].bool()]


def sample(model, prompts, steps=6, **keywords):
    """Whole sequences from left-padded `generate`, and the `[B, steps, V]` logits it drew from."""
    with torch.random.fork_rng():
        torch.manual_seed(3)
        output = model.generate(
            **padded(prompts, "left"),
            do_sample=True,
            max_new_tokens=steps,
            min_new_tokens=steps,
            pad_token_id=0,
            output_logits=True,
            return_dict_in_generate=True,
            **keywords,
        )
    rows = [torch.cat(pair) for pair in zip(prompts, output.sequences[:, -steps:], strict=True)]
    return rows, torch.stack(output.logits, 1)


def rescore(model, rows, steps=6):
    """The logits that `sample` gives, from one right-padded pass with gradients on."""
    logits = model(**padded(rows)).logits
    return torch.stack(
        [logits[i, len(row) - steps - 1 : len(row) - 1] for i, row in enumerate(rows)]
    )


def assert_sampling_equals_training(model, **keywords):
    rows, sampled = sample(model, sequences(9, 3, 6), **keywords)
    assert torch.equal(sampled, rescore(model, rows).float())


def gradients(model, batch):
    """Of the model's own loss on `batch`, by parameter name."""
    model.zero_grad()
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    model(**batch, labels=labels).loss.backward()
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def assert_same_tensors(first, second):
    assert first
    assert first.keys() == second.keys()
    assert [name for name in first if not torch.equal(first[name], second[name])] == []


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
