import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from support.models import pinned, tiny

import attnpin
from attnpin.parity.ranks import disagreements

WRAPPERS = [
    "ddp",
    "ddp, finding unused",
    "fsdp",
    "fsdp, resharding the root",
    "fsdp, checkpointed",
    "fsdp, head alone",
    "fsdp, head with norm",
]
SCENARIOS = [
    *WRAPPERS,
    *(f"{name}, lora" for name in WRAPPERS),
    "fsdp_mixed_precision",
    "ddp_lock_from_one_rank",
    "odd_ranks_are_named",
    "tensor_parallel",
    "grpo",
]


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    folder, here = tmp_path_factory.mktemp("ranks"), Path(__file__).parent
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    settings = {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(here.parent), os.getenv("PYTHONPATH")])),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "CUDA_VISIBLE_DEVICES": "",
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
    }
    done = subprocess.run(
        [*torchrun, *address, str(here / "ranks_worker.py"), str(folder)],
        env=os.environ | settings,
        capture_output=True,
        text=True,
        check=False,
    )
    return done, [json.loads(path.read_text()) for path in sorted(folder.glob("rank*.json"))]


@pytest.mark.slow
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_on_two_ranks(launch, scenario):
    done, ranks = launch
    assert [scenario in results for results in ranks] == [True, True], done.stderr[-4000:]
    for results in ranks:
        assert results[scenario] is None, results[scenario]


@pytest.mark.slow
def test_every_scenario_is_listed_and_the_ranks_end_cleanly(launch):
    done, ranks = launch
    assert done.returncode == 0, done.stderr[-4000:]
    assert sorted(ranks[0]) == sorted(SCENARIOS)


def test_the_commonest_value_comes_first_and_ranks_come_in_runs():
    reports = {n: {"dtype": "bfloat16", "backend": "flash3"} for n in range(8)}
    reports[0] = reports[5] = {"dtype": "bfloat16", "backend": "flash2"}
    assert disagreements(reports) == ["  backend: flash3 on ranks 1-4, 6-7; flash2 on ranks 0, 5"]


def test_one_process_passes_if_pinned_but_a_missing_group_does_not(monkeypatch):
    attnpin.check_ranks(pinned())
    with pytest.raises(ValueError, match="not pinned"):
        attnpin.check_ranks(tiny())
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="init_process_group"):
        attnpin.check_ranks(pinned())
