"""What is checked: first whether the results are right, then the speeds, the most telling first."""

import os
from typing import Literal, NamedTuple

_KERNEL_TESTS = "tests/kernels/triton"
_TRITON = f"{_KERNEL_TESTS}/test_{{}}.py".format
_PARITY = ["-m", "attnpin", "parity", "--backend", "triton", "--dtype", "bfloat16"]
_BENCH = ["-m", "attnpin.bench.gpu"]
_FIRST_WITH_HYBRIDS = (5, 27)  # of transformers

Phase = Literal["correctness", "speed"]


class Step(NamedTuple):
    """Each has a process of its own, since a fault on the device ends a CUDA context."""

    name: str
    kind: Literal["python", "script", "printer", "pytest"]  # the `Runner` method for `arguments`
    arguments: list[str]
    lacks: str = ""  # why it can't run here


class Stage(NamedTuple):
    """Steps that run side by side. One that times the GPU, or sizes its memory, is alone."""

    phase: Phase
    most: float  # of the whole time limit, so that a hang leaves some for the later stages
    steps: list[Step]


def stages(backends: list[str], versions: dict[str, str], everything: bool) -> list[Stage]:
    """Unless `everything`, a sample: nearly all the time goes to compiling kernels."""
    return [*_correctness(backends, versions, everything), *_speed(versions)]


def _correctness(backends: list[str], versions: dict[str, str], everything: bool) -> list[Stage]:
    sample = [] if everything else ["-m", "not exhaustive"]

    def suite(name: str, cores: float, *arguments: str) -> Step:
        count = int(min(len(os.sched_getaffinity(0)), 16) * cores)
        workers = ["-n", str(count)] if count > 1 and _has(versions, "pytest-xdist") else []
        return Step(name, "pytest", [*arguments, "-p", "support.versions", *workers])

    def conformance(name: str, cores: float, quick: str = "") -> Step:
        chosen = f"{name}-cuda and ({quick})" if quick and not everything else f"{name}-cuda"
        return suite(f"{name} conformance", cores, "tests/backends/conformance", "-k", chosen)

    whole_models = [
        Step("parity", "python", [*_PARITY, "--device", "cuda"]),
        suite("cuda graphs", 1 / 4, _TRITON("graphs"), "tests/rl/test_loop.py", "-m", "gpu"),
        suite("pinned models", 3 / 8, _TRITON("models"), *sample),
        conformance("triton", 1 / 4, "several_tiles or compilation or process"),
    ]
    elsewhere = [f"--ignore={_TRITON(name)}" for name in ("graphs", "models", "gpu_check")]
    kernels = suite(
        "triton kernels", 1, _KERNEL_TESTS, *elsewhere, "-p", "gpu_check.on_gpu", *sample
    )
    vllm = suite("vllm", 0, "tests/integrations/vllm/test_gpu.py", "-m", "gpu")
    others = [conformance(name, 0) for name in backends if name not in ("triton", "flex")]
    others += [conformance("flex", 1 / 2, "several_tiles")] if "flex" in backends else []
    found = [
        Stage("correctness", 0.3, whole_models),
        Stage("correctness", 0.4, [kernels]),
        Stage("correctness", 0.25, [vllm] if _has(versions, "vllm") else []),
        Stage("correctness", 0.25, others),
    ]
    return [stage for stage in found if stage.steps]


def _speed(versions: dict[str, str]) -> list[Stage]:
    def step(name: str, kind: Literal["python", "script"], suite: str) -> Step:
        too_old = suite.startswith("hybrid") and not _pins_hybrids(versions)
        needed = ".".join(map(str, _FIRST_WITH_HYBRIDS))
        return Step(name, kind, [*_BENCH, suite], f"needs transformers {needed}" * too_old)

    families = ("dense", "experts", "hybrid")
    suites = {"dense": "dense-steps", "kernel": "kernels"}
    suites |= {family: f"{family}-steps" for family in families}
    timed = [step(f"{name} speed", "script", suite) for name, suite in suites.items()]
    timed += [step(f"{family} sampling", "script", f"{family}-sampling") for family in families]
    warm_ups = [step(f"{name} warm-up", "python", suite) for name, suite in suites.items()]
    return [
        Stage("speed", 0.2, warm_ups),
        *(Stage("speed", 0.3, [each]) for each in timed),
        Stage("speed", 1, [Step("tune", "printer", ["-m", "attnpin", "tune", "--json"])]),
    ]


def _has(versions: dict[str, str], package: str) -> bool:
    return versions.get(package, "absent") != "absent"


def _pins_hybrids(versions: dict[str, str]) -> bool:
    if not _has(versions, "transformers"):
        return False
    return tuple(map(int, versions["transformers"].split(".")[:2])) >= _FIRST_WITH_HYBRIDS
