"""`vllm serve` with the plug-in, on loopback."""

import contextlib
import os
import subprocess
import sys
import time
import urllib.request

from support.isolation import VARIABLES
from support.meshes import free_port

_SECONDS_TO_START = 900


@contextlib.contextmanager
def server(folder, options):
    """Gives its address."""
    port = free_port()
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(folder)]
    command += f"--host 127.0.0.1 --port {port} --logprobs-mode processed_logprobs".split()
    own = {
        "VLLM_SERVER_DEV_MODE": "1",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "1",
        "VLLM_CACHE_ROOT": str(folder / "cache"),
    }
    url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + _SECONDS_TO_START
    with subprocess.Popen(command + options.split(), env=os.environ | VARIABLES | own) as process:
        try:
            while not _is_up(url):
                assert process.poll() is None
                assert time.monotonic() < deadline
                time.sleep(0.5)
            yield url
        finally:
            process.terminate()


def _is_up(url):
    try:
        return urllib.request.urlopen(f"{url}/health").status == 200
    except OSError:
        return False
