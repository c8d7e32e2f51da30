"""Runs scenarios under torchrun. Starting ranks is slow, so one launch runs many.

A scenario is a function of a mesh, which takes the launch's first ranks. Each rank writes what went
wrong in each scenario, or null, to `rank<N>.json`.
"""

import functools
import json
import math
import os
import runpy
import socket
import subprocess
import sys
import traceback
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from torch import distributed
from torch.distributed import distributed_c10d
from torch.distributed.device_mesh import DeviceMesh

PATIENCE = timedelta(seconds=180)


class Scenario(NamedTuple):
    function: object
    sizes: dict
    keywords: dict

    @property
    def ranks(self):
        return math.prod(self.sizes.values())

    @property
    def name(self):
        settings = [f"{key}={value}" for key, value in self.keywords.items()]
        mesh = "".join(f"{name}{size}" for name, size in self.sizes.items())
        return "-".join([self.function.__name__, mesh, *settings]).replace(" ", "")


def on(mesh, function, **keywords):
    """`on("dp2 tp2", function, family="llama")`"""
    return Scenario(function, {part[:2]: int(part[2:]) for part in mesh.split()}, keywords)


@functools.cache
def mesh_of(**sizes):
    """Every rank of the launch must ask for a mesh the first time, even one that isn't in it."""
    ranks = torch.arange(math.prod(sizes.values())).view(*sizes.values())
    return DeviceMesh("cpu", ranks, mesh_dim_names=tuple(sizes))


def scratch():
    """A folder that all ranks share."""
    return Path(os.environ["RANKS_FOLDER"])


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def torchrun(ranks, *arguments, timeout=1500, **variables):
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    tests = Path(__file__).parent.parent
    paths = [str(tests), str(tests.parent / "scripts"), os.getenv("PYTHONPATH")]
    settings = {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "CUDA_VISIBLE_DEVICES": "",
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *address]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    environment = os.environ | settings | variables
    with subprocess.Popen([*command, *map(str, arguments)], env=environment, **options) as run:
        try:
            output = run.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            run.terminate()  # which torchrun passes on to its ranks, as it can't a kill
            output = run.communicate()
    return subprocess.CompletedProcess(run.args, run.returncode, *output)


class Launch:
    """Runs the list of scenarios that `file` holds under `name`."""

    def __init__(self, ranks, file, name, folder):
        self.done = torchrun(ranks, "-m", __name__, file, name, RANKS_FOLDER=str(folder))
        self.results = [json.loads(path.read_text()) for path in sorted(folder.glob("rank*.json"))]
        self.ranks = ranks

    def check(self, scenario):
        reached = [scenario.name in results for results in self.results]
        assert reached == [True] * self.ranks, self.done.stderr[-4000:]
        for results in self.results:
            assert results[scenario.name] is None, results[scenario.name]
        assert self.done.returncode == 0, self.done.stderr[-4000:]


def launch_of(ranks, file, name):
    """A fixture that makes that launch once for its module."""

    @pytest.fixture(scope="module")
    def launch(tmp_path_factory):
        return Launch(ranks, file, name, tmp_path_factory.mktemp("ranks"))

    return launch


def each(scenarios):
    return pytest.mark.parametrize("scenario", scenarios, ids=lambda scenario: scenario.name)


def run(scenarios):
    """Yields each scenario's name, and what went wrong on this rank."""
    distributed_c10d.default_pg_timeout = PATIENCE  # a mesh's groups don't inherit the world's
    distributed.init_process_group("gloo", timeout=2 * PATIENCE)
    for scenario in scenarios:
        mesh, problem = mesh_of(**scenario.sizes), None
        try:
            if mesh.get_coordinate() is not None:
                scenario.function(mesh, **scenario.keywords)
        except (Exception, pytest.fail.Exception):
            problem = traceback.format_exc()
        yield scenario.name, problem
        distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    from support import meshes  # the module that the scenarios see, with its cache of meshes

    results = {}
    for name, problem in meshes.run(runpy.run_path(sys.argv[1])[sys.argv[2]]):
        results[name] = problem
        (scratch() / f"rank{os.environ['RANK']}.json").write_text(json.dumps(results))
