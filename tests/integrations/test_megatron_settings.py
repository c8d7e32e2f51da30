"""What `attnpin env` prints, put through megatron-core's own validation."""

import json
from types import SimpleNamespace
from unittest import mock

import pytest
from typer.testing import CliRunner

from attnpin.cli.main import app

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]


def printed(line):
    return json.loads(CliRunner().invoke(app, ["env", "--json", *line.split()]).stdout)


def validate(variables, flags, **_):
    from megatron.core.models.common.language_module.language_module import LanguageModule
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.enums import AttnBackend

    config = TransformerConfig(
        num_layers=1,
        hidden_size=8,
        num_attention_heads=1,
        attention_backend=AttnBackend[flags[flags.index("--attention-backend") + 1]],
        deterministic_mode="--deterministic-mode" in flags,
        batch_invariant_mode="--batch-invariant-mode" in flags,
        bf16="--bf16" in flags,
    )
    with mock.patch.dict("os.environ", variables):
        LanguageModule._set_attention_backend(SimpleNamespace(config=config))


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
    with pytest.raises(AssertionError, match="NVTE_FLASH_ATTN set to 0"):
        validate(printed("--backend fused")["variables"], printed("--backend flash")["flags"])
