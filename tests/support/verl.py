"""Tiny checkpoints, and verl's config for them. Importing this doesn't import verl."""

import importlib.util
import string
from pathlib import Path

import pytest
import torch
from support.hybrids import HYBRIDS, hybrid
from support.models import tiny, tiny_config
from tokenizers import Tokenizer, decoders, models
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast

VERL = importlib.util.find_spec("verl")
needs_verl = pytest.mark.skipif(VERL is None, reason="verl isn't installed")

SPECIAL = {"pad_token": "<pad>", "bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}
# Fewer than the model's vocabulary, whose other ids are then banned.
TOKENS = [*SPECIAL.values(), *string.ascii_letters, *string.digits, *' \n.,:?<>/{}"_']
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role[0] }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>a\n{% endif %}"
)
ACTOR, MODEL, ROLLOUT = (f"actor_rollout_ref.{part}" for part in ("actor", "model", "rollout"))
# All that attnpin asks of a config, and what verl itself has no default for.
LEAST = (
    f"{ACTOR}.strategy=fsdp2",
    "critic.strategy=fsdp2",
    f"{ROLLOUT}.name=vllm",
    f"{ACTOR}.use_dynamic_bsz=True",
)


def checkpoint(folder, family="llama", **changes):
    letters = Tokenizer(models.BPE({token: n for n, token in enumerate(TOKENS)}, []))
    letters.decoder = decoders.Fuse()
    words = PreTrainedTokenizerFast(tokenizer_object=letters, chat_template=TEMPLATE, **SPECIAL)
    words.save_pretrained(folder)
    build = hybrid if family in HYBRIDS else _with_images if family == "qwen3_5" else tiny
    build(family, eos_token_id=2, **changes).save_pretrained(folder)
    return str(folder)


def _with_images(family, **changes):
    """As Qwen3.5's checkpoints are, whatever the data."""
    text = tiny_config("qwen3_5_text", **HYBRIDS["qwen3_5_text"], **changes).to_dict()
    tower = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1}
    whole = AutoConfig.for_model(family, text_config=text, vision_config=tower)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return AutoModelForImageTextToText.from_config(whole)


def config(*overrides):
    import hydra

    folder = Path(VERL.origin).parent / "trainer" / "config"
    with hydra.initialize_config_dir(str(folder), version_base=None):
        return hydra.compose("ppo_trainer", [*LEAST, *overrides])
