"""What each backend objects to, and so what `auto` picks, worked out from device records."""

import subprocess
import sys
from operator import attrgetter
from pathlib import Path

import pytest
import torch

from attnpin import Policy
from attnpin.backends.registry import BACKENDS, order
from attnpin.dispatch.environment import resolve
from attnpin.dispatch.machines import KNOWN_DEVICES, AssumedMachine
from attnpin.dispatch.selection import choose
from attnpin.records.device import Device
from attnpin.records.request import Request

DEVICES = {**KNOWN_DEVICES, "cpu": Device("cpu"), "mps": Device("mps")}
FLASH = ("flash2", "flash3", "flash4")


def request(device, words="", dtype=torch.bfloat16, head_dim=128, value_dim=None):
    flags = dict.fromkeys(words.split(), True)
    return Request(DEVICES[device], dtype, head_dim, value_dim or head_dim, **flags)


@pytest.mark.parametrize(
    ("name", "refused", "reason", "accepted"),
    [
        ("flash2", request("t4"), "capability is 7.5", request("a100")),
        ("flash2", request("h100", dtype=torch.float32), "dtype is float32", request("h100")),
        ("flash2", request("h100", head_dim=264), "head_dim is 264", request("h100", head_dim=256)),
        ("flash2", request("h100", "sinks training"), "no sinks", request("h100", "sinks")),
        ("flash2", request("h100", "softcap dropout"), "no softcap", request("h100", "dropout")),
        ("flash2", request("h100", "alibi lse"), "no lse", request("h100", "alibi")),
        (
            "flash2",
            request("l40s", "training dropout", head_dim=256),
            "shared memory",
            request("a100", "training dropout", head_dim=256),
        ),
        ("flash3", request("b200"), "capability is 10.0", request("a100")),
        ("flash3", request("h100", "lse training"), "no lse", request("h100", "lse")),
        ("flash3", request("h100", "window invariant"), "no window", request("h100", "window")),
        (
            "flash3",
            request("h100", "training deterministic", head_dim=256),
            "head_dim is 256",
            request("h100", "training deterministic", head_dim=192),
        ),
        ("flash4", request("a100", "training"), "no backward", request("a100")),
        (
            "flash4",
            request("rtx5090", "training deterministic"),
            "not deterministic",
            request("b200", "training deterministic sinks lse"),
        ),
        (
            "flash4",
            request("b200", "softcap", head_dim=256),
            "no softcap",
            request("b200", "softcap", head_dim=192, value_dim=128),
        ),
        ("cudnn", request("h100", "sinks training"), "no sinks", request("h100", "training")),
        (
            "cudnn",
            request("h100", "training deterministic"),
            "not deterministic",
            request("h100", "deterministic"),
        ),
        (
            "cudnn",
            request("a100", head_dim=192, value_dim=128),
            "head_dim is 192",
            request("h100", head_dim=192, value_dim=128),
        ),
        ("cudnn", request("h100", "bias mixed_bias"), "q's dtype", request("h100", "bias")),
        (
            "sdpa_flash",
            request("h100", "training deterministic"),
            "not deterministic",
            request("cpu", "training deterministic"),
        ),
        ("sdpa_flash", request("h100", "mask"), "no mask", request("cpu", "mask")),
        ("sdpa_flash", request("cpu", "dropout"), "no dropout", request("h100", "dropout")),
        ("sdpa_efficient", request("t4"), "bfloat16", request("t4", dtype=torch.float16)),
        (
            "sdpa_efficient",
            request("h100", "alibi"),
            "no alibi",
            request("h100", "alibi", torch.float32),
        ),
        ("flex", request("cpu", "training"), "no training", request("h100", "training")),
        ("flex", request("cpu", "invariant"), "not invariant", request("h100", "invariant")),
        (
            "flex",
            request("h100", "bias bias_gradient deterministic"),
            "atomic",
            request("h100", "bias bias_gradient"),
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_limit_applies_where_it_should(name, refused, reason, accepted):
    assert reason in "\n".join(BACKENDS[name].objections(refused))
    assert BACKENDS[name].objections(accepted) == []


@pytest.mark.parametrize(
    ("asked", "missing", "expected"),
    [
        (request("h100", "training"), (), "flash3"),
        (request("a100", "training"), (), "flash2"),
        (request("b200", "training"), (), "flash4"),
        (request("h100", "dropout training"), (), "flash2"),
        (request("h100", "sinks training"), (), "flash4"),
        (request("h100", "training"), FLASH, "sdpa_flash"),
        (request("h100", "mask"), (), "cudnn"),
        (request("h100", "training deterministic"), FLASH, "sdpa_efficient"),
        (request("h100", dtype=torch.float32), (), "sdpa_efficient"),
        (request("t4", dtype=torch.float16), (), "sdpa_efficient"),
        (request("h100", "sinks training"), FLASH, "triton"),
        (request("h100", "invariant deterministic"), (), "triton"),
        (request("h100", "invariant deterministic"), ("triton",), "flash3"),
        (request("h100", "softcap bias bias_gradient training"), (), "flex"),
        (request("h100", dtype=torch.float64), (), "reference"),
        (request("cpu", "training"), ("native",), "sdpa_flash"),
        (request("cpu", "softcap"), ("native",), "reference"),
        (request("mps"), (), "reference"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_auto_picks(asked, missing, expected):
    policy = resolve(Policy(invariant=asked.invariant))
    assert choose(asked, policy, AssumedMachine(missing)) == expected


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("words", ["", "invariant"])
def test_every_order_names_every_backend_once(device, words):
    assert sorted(order(request(device, words))) == sorted(BACKENDS)


def test_a_cpu_hears_nothing_of_compute_capabilities():
    assert BACKENDS["cudnn"].objections(request("cpu")) == [
        "device.type is cpu, needs cuda: it has only CUDA kernels"
    ]


@pytest.mark.parametrize("name", BACKENDS)
def test_every_limit_reads_a_real_field_and_gives_a_reason(name):
    for limit in BACKENDS[name].limits:
        attrgetter(limit.field)(request("h100"))
        assert limit.why


def test_a_steady_request_forgets_layout_and_gradient_mode():
    sampling = request("h100", "sinks invariant")._replace(layout="paged", page_size=16)
    training = request("h100", "sinks invariant causal training mask")._replace(layout="packed")
    assert sampling.steady() == training.steady() == request("h100", "sinks invariant")


@pytest.mark.slow
def test_the_table_in_the_docs_is_current():
    script = Path(__file__).parents[2] / "scripts" / "backend_table.py"
    checked = subprocess.run([sys.executable, script, "--check"], capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout + checked.stderr
