"""vLLM's start-up on a GPU, and its CUDA graphs, for the runner that Triton's interpreter runs.

A graph here is a recording of the kernels that ran. As on a GPU, its replay runs none of the
model's Python, reads only the memory that the capture read, and can't bring a value to the host.
Only workers import this, since it replaces CUDA's names for good.
"""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import torch
from vllm.model_executor.layers.attention import attention
from vllm.platforms import current_platform
from vllm.v1.worker.gpu import cudagraph_utils, warmup
from vllm.v1.worker.workspace import init_workspace_manager

from attnpin.compat.vllm import is_0_24
from attnpin.kernels import replay


class Graph:
    replays = 0

    def replay(self):
        Graph.replays += 1
        self.recorded.play()

    def reset(self):
        del self.recorded


@contextmanager
def _capture(graph, pool, stream=None):
    capturing = "transformers.utils.import_utils.is_cuda_stream_capturing"
    # A GPU sees the kernels inside the operator that a compiled engine wraps its attention in.
    opened = {"unified_attention_with_output": attention.unified_attention_with_output}
    with (
        mock.patch(capturing, return_value=True),
        mock.patch.dict(vars(torch.ops.vllm), opened),
        replay.taping() as tape,
    ):
        yield
    graph.recorded = tape.replay(None)
    assert graph.recorded is not None, "the step waits for the device"


torch.cuda.CUDAGraph, torch.cuda.graph = Graph, _capture
torch.cuda.mem_get_info = lambda: (0, 0)
type(current_platform).graph_pool_handle = object
cudagraph_utils.graph_capture = lambda *_, **named: nullcontext(SimpleNamespace(stream=None))
cudagraph_utils.capture_pool = lambda *_: nullcontext()


class Extension:
    def start_as_on_a_gpu(self, capture):
        runner = self.model_runner
        del runner.get_model().forward  # the CPU's own replays
        init_workspace_manager(self.device)
        runner.profile_run()
        runner._dummy_run(runner.max_num_tokens, is_profile=True)  # as FlashInfer's tuning does
        if not is_0_24():  # which warms up after it has captured
            warmup.warmup_kernels(runner, self.execute_model, self.sample_tokens)
            warmup.run_kv_cache_sizing_warmup(runner, self.execute_model, self.sample_tokens)
        if capture:
            runner.capture_model()
        if is_0_24():
            warmup.warmup_kernels(runner, self.execute_model, self.sample_tokens)
        with torch.inference_mode():
            runner._dummy_sampler_run(runner._dummy_run(runner.max_num_reqs)[1])

    def count_replays(self):
        count, Graph.replays = Graph.replays, 0
        return count
