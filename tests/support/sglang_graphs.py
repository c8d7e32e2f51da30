"""SGLang's own runner of CUDA graphs, on a CPU, for an engine that is forked after `install`.

A graph here is a recording of the kernels that ran. As on a GPU, its replay runs none of the
model's Python, reads only the memory that the capture read, and can't bring a value to the host.
"""

import multiprocessing
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import torch

from attnpin.kernels import replay

REPLAYS = multiprocessing.Value("i")  # counted in the scheduler's process


class Graph:
    def replay(self):
        REPLAYS.value += 1
        self.recorded.play()

    def reset(self):
        del self.recorded


@contextmanager
def _capture(cuda_graph, pool, stream):
    capturing = "transformers.utils.import_utils.is_cuda_stream_capturing"
    with mock.patch(capturing, return_value=True), replay.taping() as tape:
        yield
    cuda_graph.recorded = tape.replay(None)
    assert cuda_graph.recorded is not None, "the step waits for the device"


def install(sizes):
    from sglang.srt.model_executor import model_runner
    from sglang.srt.model_executor.graph_shared_output import GraphSharedOutput
    from sglang.srt.model_executor.model_runner_components import cuda_graph_setup
    from sglang.srt.model_executor.runner import decode_cuda_graph_runner as decoding

    def capture(model_runner):
        model_runner.model.is_captured = True
        model_runner.graph_shared_output = GraphSharedOutput(device="cpu", max_rows=max(sizes))
        return cuda_graph_setup.GraphCapture(
            runner=decoding.DecodeCudaGraphRunner(model_runner),
            memory_phase="decode",
            memory_usage_gb=0,
            capture_time=0,
        )

    def start(runner, **keywords):
        stock(runner, **keywords)
        runner.init_decode_cuda_graph()

    torch.cuda.CUDAGraph = Graph
    torch.cpu.graph, torch.cpu.graph_pool_handle = _capture, object
    torch.cpu.is_current_stream_capturing = lambda: False
    decoding.get_batch_sizes_to_capture = lambda *_, **__: (sizes, [])
    decoding.get_or_create_global_graph_capture_stream = lambda: None
    decoding.graph_capture = lambda stream: nullcontext(SimpleNamespace(stream=None))
    model_runner.capture_decode_graph = capture
    stock = model_runner.ModelRunner.init_cuda_graphs
    model_runner.ModelRunner.init_cuda_graphs = start


def count_replays():
    count, REPLAYS.value = REPLAYS.value, 0
    return count
