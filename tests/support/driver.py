"""Triton's own launch path, down to a mock libcuda. Once loaded, that stays for the process."""

import ctypes
import re
import struct
import subprocess
from pathlib import Path

import torch
import triton
from triton.backends.nvidia import driver as nvidia
from triton.runtime.jit import JITFunction

from attnpin.kernels.triton import launch

STREAM = 77
_ON_LAUNCH = ctypes.CFUNCTYPE(
    None, *[ctypes.c_uint] * 3, ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p)
)
_FORMATS = {"i32": "i", "i64": "q", "fp32": "f"}


def install(folder):
    """From now on, checks that each launch reaches the driver as its PTX declares. Lists them."""
    library = _built(folder)
    triton.knobs.nvidia.libcuda_path = str(folder)
    driver = nvidia.CudaDriver()
    driver.get_current_device = lambda: 0
    driver.get_current_stream = lambda device: STREAM
    driver.get_device_capability = launch.capability = lambda device: (9, 0)
    triton.runtime.driver.set_active(driver)
    names, stock_run = [], JITFunction.run

    def run(kernel, *arguments, grid, warmup, **named):
        compiled = stock_run(kernel, *arguments, grid=grid, warmup=True, **named)
        declared = re.search(r"\.entry \w+\((.*?)\)", compiled.asm["ptx"], re.DOTALL)[1]
        widths = [int(bits) // 8 for bits in re.findall(r"\.param \.[a-z](\d+)", declared)]
        given = dict(zip(kernel.arg_names, arguments, strict=False)) | named
        kinds = compiled.src.signature
        expected = [raw for name in kinds for raw in _encoded(kinds[name], given[name])]
        expected += [bytes(8)] * 2  # Triton's two scratch buffers, which we don't use
        assert list(map(len, expected)) == widths, compiled.name
        received = []

        @_ON_LAUNCH
        def on_launch(programs, threads, shared, stream, pointers):
            values = [ctypes.string_at(pointers[n], width) for n, width in enumerate(widths)]
            received.append((programs, threads, shared, stream, values))

        hook = ctypes.c_void_p.in_dll(library, "on_launch")
        hook.value = ctypes.cast(on_launch, ctypes.c_void_p).value
        stock_run(kernel, *arguments, grid=grid, warmup=False, **named)
        threads = 32 * named.get("num_warps", 4)
        assert received == [(*grid, threads, compiled.metadata.shared, STREAM, expected)]
        names.append(compiled.name)

    JITFunction.run = run
    return names


def _built(folder):
    source, library = Path(__file__).with_name("libcuda.c"), Path(folder, "libcuda.so.1")
    options = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{nvidia.include_dirs[0]}"]
    subprocess.run(["cc", *options, source, "-o", library], check=True)
    return ctypes.CDLL(str(library))


def _encoded(kind, value):
    if isinstance(kind, tuple):
        return [raw for pair in zip(kind, value, strict=True) for raw in _encoded(*pair)]
    if kind == "constexpr":
        assert not isinstance(value, torch.Tensor)
        return []
    if kind.startswith("*"):
        return [struct.pack("Q", value.data_ptr())]
    return [struct.pack(_FORMATS[kind], value)]
