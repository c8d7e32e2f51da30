"""A tokenizer and a GRPO trainer small enough for tests."""

import os
from unittest import mock

import torch
import transformers
from support.models import VOCABULARY
from tokenizers import Tokenizer, models, pre_tokenizers

EOS = 2


def tokenizer(spell="w{}".format, **changes):
    """Token n, but for 1, is the word "wn"."""
    # transformers' stop strings need a tokenizer that can spell "abcdef".
    ids = {"abcdef" if n == 1 else spell(n): n for n in range(VOCABULARY)}
    words = Tokenizer(models.WordLevel(ids, unk_token="w3"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="w0", eos_token=f"w{EOS}", padding_side="left", **changes
    )


def odd_tokens(completion_ids, **_):
    return [sum(token % 2 for token in row) / len(row) for row in completion_ids]


def grpo_trainer(model, folder, lora=None, trainer_keywords=(), kind="GRPO", **changes):
    import datasets
    import peft
    import trl

    settings = {
        "output_dir": str(folder),
        "use_cpu": True,
        "bf16": False,
        "report_to": "none",
        "save_strategy": "no",
        "disable_tqdm": True,
        "logging_steps": 1,
        "max_steps": 2,
        "learning_rate": 1e-2,
        "per_device_train_batch_size": 4,
        "num_generations": 2,
        "max_completion_length": 6,
        "temperature": 0.8,
        "beta": 0.0,
        "activation_checkpointing": False,
    }
    prompts = [" ".join(f"w{10 + n + i}" for i in range(2 + n * 3 % 7)) for n in range(16)]
    adapters = None if lora is None else peft.LoraConfig(r=4, task_type="CAUSAL_LM", **lora)
    transformers.set_seed(0)
    keywords = {
        "train_dataset": datasets.Dataset.from_dict({"prompt": prompts}),
        "processing_class": tokenizer(),
    }
    with mock.patch.dict(os.environ, CI="1"):  # or else TRL reports its use
        return getattr(trl, f"{kind}Trainer")(
            model,
            reward_funcs=odd_tokens,
            args=getattr(trl, f"{kind}Config")(**settings | changes),
            peft_config=adapters,
            **keywords | dict(trainer_keywords),
        )


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


def weights(trainer):
    return {name: p.detach().clone() for name, p in trainer.model.named_parameters()}


def train_exactly(trainer):
    from attnpin.integrations.trl import attach

    before = weights(trainer)
    attach(trainer).train()
    steps = trainer.args.max_steps
    assert logged(trainer, "attnpin/logprob_gap") == [0] * steps
    for name in ("identical", "ratio_min", "ratio_max"):
        assert logged(trainer, f"attnpin/{name}") == [1] * steps
    after = weights(trainer)
    assert any(not torch.equal(before[name], after[name]) for name in before)
    return after


def fsdp_on_a_cpu():
    """accelerate turns FSDP on only for accelerators, though torch's runs over gloo."""
    from accelerate.state import AcceleratorState, DistributedType, PartialState

    stock = AcceleratorState.__init__

    def init(self, *args, fsdp_plugin=None, **keywords):
        stock(self, *args, fsdp_plugin=fsdp_plugin, **keywords)
        if fsdp_plugin is not None:
            self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            PartialState().distributed_type = DistributedType.FSDP
            if self.mixed_precision != "no":
                fsdp_plugin.set_mixed_precision(self.mixed_precision)

    return mock.patch.object(AcceleratorState, "__init__", init)
