"""What a mesh on a GPU needs, with the meta device standing for the GPU."""

import pytest
from support.models import tiny
from torch import distributed
from torch.testing._internal.distributed.fake_pg import FakeStore

import attnpin
from attnpin.distributed.agreement import Peers


@pytest.fixture
def two_fake_ranks():
    distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    yield
    distributed.destroy_process_group()


def test_buffers_follow_the_parameters_without_fsdp(two_fake_ranks, monkeypatch):
    monkeypatch.setattr(Peers, "meet", lambda *_, **__: False)  # which reads the device
    mesh = distributed.DeviceMesh("meta", [0, 1], mesh_dim_names=("tp",))
    model = attnpin.parallelize(tiny("deepseek_v3"), mesh)
    assert any("correction_bias" in name for name, _ in model.named_buffers())
    assert {x.device.type for x in model.buffers()} == {"meta"}
