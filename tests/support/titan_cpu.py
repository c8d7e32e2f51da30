"""torchtitan's trainer on a CPU. Run as a module, it is `torchtitan.train` with these stand-ins."""

import functools
import inspect
import sys
from types import SimpleNamespace

import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.pipelining.schedules import PipelineScheduleMulti, PipelineScheduleSingle
from torchtitan import train


def _nothing(*_):
    pass


_DEVICE = SimpleNamespace(
    **dict.fromkeys(("set_device", "synchronize", "empty_cache"), _nothing),
    reset_peak_memory_stats=_nothing,
    device_count=lambda: 1,
    current_device=lambda: 0,
    memory_stats=lambda _: {},
    get_device_name=lambda _: "CPU",
    get_device_properties=lambda _: SimpleNamespace(total_memory=2**30),
)


@functools.cache
def stand_in():
    """For the rest of the process."""
    for name, module in list(sys.modules.items()):
        if name.startswith("torchtitan."):
            found = {"device_type": "cpu", "device_module": _DEVICE}
            vars(module).update({key: x for key, x in found.items() if key in vars(module)})
    # gloo has no sum that scales its terms, and torchtitan's factor is 1.
    set_factor = FSDPModule.set_gradient_divide_factor

    def with_plain_sum(unit, factor):
        set_factor(unit, factor)
        unit.set_force_sum_reduction_for_comms(True)

    FSDPModule.set_gradient_divide_factor = with_plain_sum
    # torchtitan is written for a later torch than 2.13, which lacks these two.
    vars(torch.distributed).setdefault("set_timeout", _nothing)
    for schedule in (PipelineScheduleSingle, PipelineScheduleMulti):
        if "arg_mbs" not in inspect.signature(schedule.step).parameters:
            schedule.step = _taking_microbatches(schedule.step)


def _taking_microbatches(step):
    def joined(schedule, *, arg_mbs, kwarg_mbs, target_mbs, **others):
        args = [torch.cat(parts) for parts in zip(*arg_mbs or (), strict=True)]
        positions = torch.cat([kwargs["positions"] for kwargs in kwarg_mbs])
        target = target_mbs and torch.cat(target_mbs)
        return step(schedule, *args, positions=positions, target=target, **others)

    return joined


if __name__ == "__main__":
    stand_in()
    train.main()
