"""Stands in for torch's CUDA graphs."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch


@contextmanager
def captures(during):
    """Lists what `during()` gave for each capture, which runs inside it. A replay does nothing."""
    found = []

    @contextmanager
    def graph(cuda_graph, pool, stream, capture_error_mode=None):
        with during() as seen, pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
            found.append(seen)
            yield

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "CUDAGraph", lambda: SimpleNamespace(replay=lambda: None))
        patch.setattr(torch.cuda, "Stream", lambda device: device)
        patch.setattr(torch.cuda, "graph_pool_handle", object)
        patch.setattr(torch.cuda, "device", nullcontext)
        patch.setattr(torch.cuda, "graph", graph)
        yield found
