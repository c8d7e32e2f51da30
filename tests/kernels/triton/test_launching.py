"""Triton's real launcher, over a mock driver. The interpreter and the compiler both bypass it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.cases import FEATURES, Case
from support.tiles import product_table, product_tile

from attnpin.dispatch.arguments import checked_call
from attnpin.kernels.recurrent import Convolution, Division, Scan
from attnpin.kernels.triton import attention, primitives, recurrent


def attend(layout, features):
    case = Case(layout, ((1, 20), (1, 9)), torch.bfloat16, 16, True, frozenset(features))
    q, k, v, keywords = case.build("cpu")
    call = checked_call(q, k, v, **keywords)
    return call, *attention.forward(call, invariant=False)


def decoding():
    attend("paged+packed", ["grouped"])
    x = torch.ones(3, 16, dtype=torch.bfloat16)
    primitives.linear(primitives.norm(x, x[0], None, 1e-5, False, 0.0, x.dtype), x, None)


def many_rows():
    x, ends = torch.ones(300, 64, dtype=torch.bfloat16), torch.tensor([5, 300])
    with product_tile(product_table((9, 0), x.dtype).defaults[0]):
        primitives.linear(x, x[:72], None)
        primitives.grouped_matmul(x, x[:128].view(2, 64, 64), ends)


def the_fused():
    x, places = torch.ones(4, 4), torch.arange(4)[:, None]
    primitives.norm_gradients(x, x, x, x[0], 1e-5, False, 0.0, x.dtype, None)
    primitives.gated(primitives.softmax(x), x, "silu")
    primitives.rotate(x[None, None], x[None, None], x[None], x[None], 4, False, x.dtype)
    weights, chosen, chances = primitives.route(x, 1, True, x.dtype)
    primitives.route_gradient(chances, chosen, weights, True, x.dtype)
    primitives.sort_choices(chosen, 4)
    primitives.spread_choices(x, places, weights, x, x.dtype)
    primitives.combine_choices(x, places, weights, x.dtype)


def the_rest():
    the_fused()
    call, out, lse = attend("padded", FEATURES)
    attention.backward(call, out, lse, out, lse)
    long = out.new_ones(1, 2000, 1, 16)
    attention.forward(checked_call(long[:, :1], long, long), invariant=True)
    x, integers = torch.ones(4, 4), torch.arange(4)
    primitives.grouped_matmul(x, x.expand(4, -1, -1), integers)
    primitives.grouped_outer(x, x, integers)
    primitives.activation(x, "silu")
    chosen, statistics = primitives.logprobs(x, integers, 0.7)
    primitives.logprobs_gradient(x, integers, x[0], statistics, chosen)
    q, gate, division = x.expand(1, 4, 4, 4), x[None], Division(None, None, torch.tensor([0, 4]))
    state = torch.ones(1, 4, 4, 4)
    scan = Scan(q, q, q, gate[..., None], gate, x[0], state, 0.1, True, True)
    recurrent.scan_gradients(scan, division, q, state)
    recurrent.chunked.scan_gradients(scan._replace(initial_PHKV=None), division, q, None)
    convolution = Convolution(gate, x, x[0], gate[:, :3], 3, True)
    recurrent.convolution_gradients(convolution, division, gate, gate[:, :3])


DECODING = {"index", "forward", "norm", "matmul"}
MANY_ROWS = {"persistent_matmul", "plan_groups", "persistent_grouped"}


def every_kernel():
    sources = Path(attention.__file__).parent.rglob("*.py")
    lines = [line for path in sources for line in path.read_text().splitlines()]
    return {x[4:].partition("_kernel(")[0] for x in lines if x[:4] == "def " and "_kernel(" in x}


@pytest.mark.skipif(torch.cuda.is_available(), reason="the real driver is loaded")
@pytest.mark.parametrize(
    "whole",
    [pytest.param(False, marks=pytest.mark.slow), pytest.param(True, marks=pytest.mark.exhaustive)],
)
def test_the_driver_gets_what_each_kernel_declares(whole, tmp_path):
    command = [sys.executable, "-P", __file__, tmp_path, "decoding", "many_rows"]
    command += ["the_rest"] * whole
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(command, env=variables, stdout=subprocess.PIPE, text=True, check=True)
    launched = {name.removesuffix("_kernel") for name in done.stdout.split()}
    assert launched == (every_kernel() if whole else DECODING | MANY_ROWS)


if __name__ == "__main__":
    from support import driver

    names = driver.install(sys.argv[1])
    for work in sys.argv[2:]:
        globals()[work]()
    print(*names)
