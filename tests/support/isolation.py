"""Run tests in a process of their own, since vLLM changes torch and reads variables on import."""

import functools
import gc
import multiprocessing
import os
import runpy
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor

import pytest

# Nothing leaves this machine: vLLM would report its use, and ask a public server for a route.
VARIABLES = {
    "ATTNPIN_VLLM": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "OMP_NUM_THREADS": "1",
}
# The second is the runner that a GPU uses.
RUNNERS = {"standalone": {}, "triton": {"TRITON_INTERPRET": "1"}}


def isolated(test):
    """The test's body runs in the process for its `runner` argument, which many tests share."""

    @functools.wraps(test)
    def submit(**arguments):
        pool = _pool(arguments.get("runner", "standalone"))
        failure = pool.submit(_run, test.__code__.co_filename, test.__name__, arguments).result()
        if failure:
            pytest.fail(failure, pytrace=False)

    return submit


@functools.cache
def _pool(runner):
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start, (runner,))


def _start(runner):
    _start.cache = tempfile.TemporaryDirectory()
    os.environ.update(VARIABLES | RUNNERS[runner], VLLM_CACHE_ROOT=_start.cache.name)
    gc.collect = lambda *_: 0  # vLLM calls it so often that it would take most of the time
    import vllm.platforms  # noqa: F401

    from attnpin.integrations.vllm.cpu import platform

    platform._CACHE_BYTES = 2**22  # for the engines that TRL starts


def _run(path, name, arguments):
    """A failure comes back as text, since not every exception pickles."""
    try:
        _module(path)[name].__wrapped__(**arguments)
    except BaseException:
        return traceback.format_exc()
    return None


_module = functools.cache(runpy.run_path)
