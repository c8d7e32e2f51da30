"""What is checked, the most valuable first."""

import os
from importlib.util import find_spec
from typing import Literal, NamedTuple

_TRITON = "tests/kernels/triton/test_{}.py".format
_KERNEL_TESTS = ("invariance", "accuracy", "primitives", "safety", "tracing")
_PARITY = ["-m", "attnpin", "parity", "--backend", "triton", "--dtype", "bfloat16"]


class Step(NamedTuple):
    """Each has a process of its own, since a fault on the device ends a CUDA context."""

    name: str
    kind: Literal["python", "script", "pytest"]  # the `Runner` method that takes `arguments`
    arguments: list[str]


class Stage(NamedTuple):
    """Steps that run side by side. One that times the GPU, or sizes its memory, is alone."""

    most: float  # of the whole time limit, so that a hang leaves some for the later stages
    steps: list[Step]


def stages(backends: list[str], everything: bool) -> list[Stage]:
    """Unless `everything`, a sample: nearly all the time goes to compiling kernels."""
    sample = [] if everything else ["-m", "not exhaustive"]

    def suite(name: str, cores: float, *arguments: str) -> Step:
        return Step(name, "pytest", [*arguments, *_workers(cores)])

    def conformance(name: str, cores: float, quick: str = "") -> Step:
        chosen = f"{name}-cuda and ({quick})" if quick and not everything else f"{name}-cuda"
        return suite(f"{name} conformance", cores, "tests/backends/conformance", "-k", chosen)

    whole_models = [
        Step("parity", "python", [*_PARITY, "--device", "cuda"]),
        suite("cuda graphs", 1 / 4, _TRITON("graphs"), "tests/rl/test_loop.py", "-m", "gpu"),
        suite("pinned models", 3 / 8, _TRITON("models"), *sample),
        Step("model warm-up", "python", ["-m", "attnpin.bench.gpu_model"]),
        Step("kernel warm-up", "python", ["-m", "attnpin.bench.gpu"]),
    ]
    kernels = [
        suite("triton kernels", 1 / 2, *map(_TRITON, _KERNEL_TESTS), *sample),
        suite("recurrent kernels", 1 / 4, _TRITON("recurrent"), *sample),
        conformance("triton", 1 / 4, "several_tiles or compilation or process"),
    ]
    vllm = suite("vllm", 0, "tests/integrations/vllm/test_gpu.py", "-m", "gpu")
    others = [conformance(name, 0) for name in backends if name not in ("triton", "flex")]
    found = [
        Stage(0.35, whole_models),
        Stage(0.2, [Step("model speed", "script", ["-m", "attnpin.bench.gpu_model"])]),
        Stage(0.2, [Step("kernel speed", "script", ["-m", "attnpin.bench.gpu"])]),
        Stage(0.45, kernels),
        Stage(0.3, [vllm] if find_spec("vllm") else []),
        Stage(0.3, others),
        Stage(1, [conformance("flex", 1 / 2, "several_tiles")] if "flex" in backends else []),
    ]
    return [stage for stage in found if stage.steps]


def _workers(share: float) -> list[str]:
    count = int(min(len(os.sched_getaffinity(0)), 16) * share)
    return ["-n", str(count)] if count > 1 and find_spec("xdist") else []
