"""Compiles the kernels that a call would launch, for a GPU that isn't there."""

import re
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import pytest
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from attnpin.kernels.triton import launch

# The most that one block may use, in bytes, by compute capability (CUDA programming guide).
SHARED_MEMORY = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10, 120: 99 << 10}
TENSOR_MEMORY_COLUMNS = 512


class Launch(NamedTuple):
    """A kernel as Triton would specialise it for the arguments that it was given."""

    source: ASTSource
    target: GPUTarget
    options: object

    @property
    def name(self):
        return self.source.name

    def compile(self):
        return triton.compile(self.source, target=self.target, options=self.options.__dict__)


@contextmanager
def launches(arch):
    """Collect launches in a list, and run none. CPU tensors stand in for the GPU's."""
    target = GPUTarget("cuda", arch, 32)
    backend = make_backend(target)
    seen = []

    def run(kernel, *arguments, grid, warmup, **named):
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        bound = bind(*arguments, **named)
        options, signature, constants, attributes = kernel._pack_args(backend, named, *bound)
        seen.append(Launch(ASTSource(kernel, signature, constants, attributes), target, options))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(JITFunction, "run", run)
        patch.setattr(launch, "gpu", lambda device: launch.Gpu("compiler", divmod(arch, 10), 132))
        yield seen


def matrix_instructions(compiled):
    """The kinds of tensor-core instruction in a kernel, with the tile's width left out."""
    pattern = r"\b(?:wgmma\.mma_async|mma\.sync|tcgen05\.mma)\.[\w.:]+"
    return {re.sub(r"n\d+k", "k", found) for found in re.findall(pattern, compiled.asm["ptx"])}


def registers_and_spills(compiled):
    """Registers per thread, and bytes of stack per thread, which is where registers spill."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return tuple(map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()))


def ptxas_complaints(compiled):
    """Triton hides them. They include the note that tensor-core instructions were serialised."""
    arch = compiled.metadata.target.arch
    target = re.search(r"\.target (\w+)", compiled.asm["ptx"])[1]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "k.ptx").write_text(compiled.asm["ptx"])
        command = [get_ptxas(arch).path, "-v", "--fmad=false", f"--gpu-name={target}", "k.ptx"]
        log = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
    return re.findall(r".*(?:warning|Performance Loss).*", log)
