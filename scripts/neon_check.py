"""Cross-build the NEON kernels, run them under qemu-user, and compare their bits with x86's."""

import platform
import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CROSS_COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
CROSS_OPTIONS = (
    "-DCMAKE_SYSTEM_NAME=Linux",
    "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
    f"-DCMAKE_CXX_COMPILER={CROSS_COMPILER}",
)


def digests(name, options=(), runner=()):
    """{instruction set: {result: digest}} from one build of tests/kernels/cross/digest.cpp."""
    folder = ROOT / "build" / name
    configure = ["cmake", "-S", ROOT, "-B", folder, "-DATTNPIN_DIGEST=ON", *options]
    for command in (configure, ["cmake", "--build", folder, "--parallel", "2"]):
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    found = defaultdict(dict)
    for line in subprocess.check_output([*runner, folder / "digest"], text=True).splitlines():
        instruction_set, result, digest = line.split()
        found[f"{name} {instruction_set}"][result] = digest
    return found


def main():
    if platform.machine() != "x86_64":
        sys.exit("This check runs on x86-64. On Arm, `make test` runs the NEON kernels themselves.")
    missing = [tool for tool in ("cmake", CROSS_COMPILER, EMULATOR) if not shutil.which(tool)]
    if missing:
        sys.exit(
            f"Missing: {', '.join(missing)}. "
            "On Debian: apt-get install cmake g++-aarch64-linux-gnu qemu-user"
        )
    found = digests("x86_64")
    found |= digests("aarch64", CROSS_OPTIONS, (EMULATOR, "-L", "/usr/aarch64-linux-gnu"))
    expected = found["x86_64 portable"]
    failed = not expected or "aarch64 neon" not in found
    for name, results in found.items():
        differing = [result for result in expected if results.get(result) != expected[result]]
        print(f"{name}: {len(expected) - len(differing)} of {len(expected)} equal", *differing)
        failed |= bool(differing)
    sys.exit(failed)


if __name__ == "__main__":
    main()
