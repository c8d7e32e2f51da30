"""Whatever a user names is printed as it is, on a terminal too."""

import pytest
from support.models import tiny
from support.training import tokenizer
from typer.testing import CliRunner

from attnpin.cli.main import app

HOSTILE = "[/x][red]:smile:\x1b]0;title\x07\x9b\u202e"
SHOWN = r"[/x][red]:smile:\x1b]0;title\x07\x9b\u202e"


def printed(*arguments, **variables):
    variables |= {"FORCE_COLOR": "1", "TTY_COMPATIBLE": "1", "TERM": "xterm", "COLUMNS": "400"}
    result = CliRunner().invoke(app, arguments, env=variables, color=True, catch_exceptions=False)
    for obeyed in ("\x1b]", "\x07", "\x9b", "\u202e", "😄"):
        assert obeyed not in result.output
    return result.output


@pytest.mark.parametrize(
    "arguments",
    [
        ["parity", f"./{HOSTILE}"],
        ["parity", f"~{HOSTILE}"],
        ["parity", "./model", "--prompts", HOSTILE],
        ["parity", "./model", "--sampler", HOSTILE],
        ["compare", "./model", HOSTILE],
        ["lock", "--check", HOSTILE],
        ["lock", "./model", "-o", f"{HOSTILE}/run.lock"],
        ["bench", "--plot", HOSTILE],
        ["explain", "--device", HOSTILE],
        ["env", "--backend", HOSTILE],
        ["doctor", HOSTILE[:-1]],
        [HOSTILE],
    ],
    ids=ascii,
)
def test_in_an_error(arguments):
    assert "[/x][red]:smile:" in printed(*arguments)


@pytest.mark.parametrize("command", ["doctor", "explain"])
@pytest.mark.parametrize("variable", ["ATTNPIN_BACKEND", "NVTE_FUSED_ATTN"])
def test_in_a_variable(command, variable):
    assert SHOWN in printed(command, **{variable: HOSTILE})


@pytest.mark.slow
def test_in_the_name_of_a_model_that_loads(tmp_path):
    folder, lock = tmp_path / HOSTILE, tmp_path / HOSTILE / "run.lock"
    tiny(num_hidden_layers=1).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    assert f"{SHOWN}, float32" in printed("parity", str(folder), "--new-tokens", "1")
    assert f"{SHOWN}/run.lock" in printed("lock", str(folder), "-o", str(lock))
    assert f"{SHOWN}/run.lock matches" in printed("lock", "--check", str(lock))
