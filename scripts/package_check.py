"""Install the committed tree in each way that users do, and run it outside the checkout.

Each install goes to a folder of its own and borrows only the dependencies of this environment.
"""

import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def python(*arguments, **options):
    subprocess.run([sys.executable, *arguments], check=True, **options)


def check(source, target):
    print(f"== {source}", flush=True)
    python(
        "-m", "pip", "install", "--quiet", "--no-deps", "--no-cache-dir", "--target", target, source
    )
    # -S skips .pth files, and with them the editable install.
    paths = os.pathsep.join([str(target), sysconfig.get_path("purelib")])
    outside = {"cwd": target.parent, "env": os.environ | {"PYTHONPATH": paths}}
    python("-S", target / "bin" / "attnpin", "parity", "--backend", "native", **outside)


def main():
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        subprocess.run(["git", "clone", "--quiet", ROOT, folder / "clone"], check=True)
        python("-m", "build", "--outdir", folder, folder / "clone", stdout=subprocess.DEVNULL)
        (wheel,), (sdist,) = folder.glob("*.whl"), folder.glob("*.tar.gz")
        for number, source in enumerate((wheel, sdist, f"git+{ROOT.as_uri()}")):
            check(source, folder / f"install-{number}")


if __name__ == "__main__":
    main()
