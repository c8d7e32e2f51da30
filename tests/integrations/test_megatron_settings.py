"""What `attnpin env` prints, put through megatron-core's own validation."""

import json
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from typer.testing import CliRunner

from attnpin.cli.main import app

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]
VERSION = "--flash-attention-version"


def printed(line):
    return json.loads(CliRunner().invoke(app, ["env", "--json", *line.split()]).stdout)


def validate(variables, flags, **_):
    from megatron.core.models.common.language_module.language_module import LanguageModule
    from megatron.core.transformer import TransformerConfig, utils
    from megatron.core.transformer.enums import AttnBackend

    newer = {}
    if not (is_0_16 := hasattr(LanguageModule, "_set_attention_backend")) and VERSION in flags:
        newer = {"flash_attention_version": int(flags[flags.index(VERSION) + 1])}
    config = TransformerConfig(
        num_layers=1,
        hidden_size=8,
        num_attention_heads=1,
        attention_backend=AttnBackend[flags[flags.index("--attention-backend") + 1]],
        deterministic_mode="--deterministic-mode" in flags,
        batch_invariant_mode="--batch-invariant-mode" in flags,
        bf16="--bf16" in flags,
        params_dtype=torch.bfloat16 if "--bf16" in flags else torch.float32,
        attention_dropout=0.0 if "--attention-dropout" in flags else 0.1,
        **newer,
    )
    with mock.patch.dict("os.environ", variables):
        if is_0_16:
            LanguageModule._set_attention_backend(SimpleNamespace(config=config))
        else:
            config.batch_invariant_mode = False  # or it would ask for TransformerEngine
            utils.set_attention_backend(config)


@pytest.mark.parametrize(
    "line",
    [
        *(f"--backend {name}" for name in ("auto", "flash", "flash2", "unfused", "local")),
        "--backend fused --deterministic",
        "--backend flash3 --invariant",
    ],
)
def test_megatron_accepts_it(line):
    validate(**printed(line))


def test_it_would_refuse_another_backends_variables():
    with pytest.raises(AssertionError, match=r"NVTE_FLASH_ATTN (is )?set to 0"):
        validate(printed("--backend fused")["variables"], printed("--backend flash")["flags"])
