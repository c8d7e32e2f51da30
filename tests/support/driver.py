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
    driver.get_device_capability = lambda device: (9, 0)
    launch.gpu = lambda device: launch.Gpu("mock", (9, 0), 132)
    triton.runtime.driver.set_active(driver)
    names, stock_run = [], JITFunction.run

    def run(kernel, *arguments, grid, warmup, **named):
        compiled = stock_run(kernel, *arguments, grid=grid, warmup=True, **named)
        declared = re.search(r"\.entry \w+\((.*?)\)", compiled.asm["ptx"], re.DOTALL)[1]
        parameters = re.findall(
            r"\.param (?:\.align \d+ )?\.[a-z](\d+) .*?(?:\[(\d+)\])?,?\n", declared
        )
        widths = [int(bits) // 8 * int(count or 1) for bits, count in parameters]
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


def _descriptor(value):
    """What the mock makes a tensor map of, innermost axis first, then the shape and the strides."""
    steps = [stride * value.base.element_size() for stride in value.strides[-2::-1]]
    words = [value.base.data_ptr(), 0, *value.shape[::-1], *steps]
    tensor_map = struct.pack(f"{len(words)}Q", *words).ljust(128, b"\0")
    shape = [struct.pack("i", size) for size in value.shape]
    return [tensor_map, *shape, *(struct.pack("q", stride) for stride in value.strides)]


def _encoded(kind, value):
    if isinstance(kind, tuple):
        return [raw for pair in zip(kind, value, strict=True) for raw in _encoded(*pair)]
    if kind == "constexpr":
        assert not isinstance(value, torch.Tensor)
        return []
    if kind.startswith("tensordesc"):
        return _descriptor(value)
    if kind.startswith("*"):
        return [struct.pack("Q", value.data_ptr())]
    return [struct.pack(_FORMATS[kind], value)]
