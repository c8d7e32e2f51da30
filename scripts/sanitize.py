"""Run the core's tests against a build with AddressSanitizer and UBSan. Needs GCC on Linux."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FOLDER = ROOT / "build" / "sanitized"
TESTS = ("tests/kernels/cpu", "tests/ops", "tests/backends/conformance")
SELECTION = "(native or kernels or ops) and not opcheck and not compil"

# Puts the sanitized module in place of the installed one, before attnpin is imported.
LAUNCHER = """
import importlib.util, sys
import pytest, torch
spec = importlib.util.spec_from_file_location("attnpin.kernels.cpu._core", sys.argv[1])
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])
sys.exit(pytest.main(sys.argv[2:]))
"""


def library(name):
    compiler = os.environ.get("CXX", "c++")
    return subprocess.check_output([compiler, f"-print-file-name={name}"], text=True).strip()


def main():
    import nanobind

    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    configure = [
        *("cmake", "-S", ROOT, "-B", FOLDER, "-DATTNPIN_SANITIZE=ON"),
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-Dnanobind_DIR={nanobind.cmake_dir()}",
    ]
    for command in (configure, ["cmake", "--build", FOLDER, "--parallel", "2"]):
        subprocess.run(command, check=True, env=environment)
    (module,) = FOLDER.glob("_core*.so")
    environment |= {
        # The sanitizer must load first, and find the C++ runtime to intercept exceptions.
        "LD_PRELOAD": f"{library('libasan.so')} {library('libstdc++.so')}",
        "ASAN_OPTIONS": "detect_leaks=0",  # Python and torch keep memory until exit
        "OMP_WAIT_POLICY": "passive",
    }
    arguments = [*TESTS, "-k", SELECTION, "--capture=sys", *sys.argv[1:]]
    command = [sys.executable, "-c", LAUNCHER, module, *arguments]
    sys.exit(subprocess.run(command, cwd=ROOT, env=environment, check=False).returncode)


if __name__ == "__main__":
    main()
