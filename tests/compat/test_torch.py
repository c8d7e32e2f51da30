"""torch's private names still mean what we assume."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from attnpin.compat import dynamo
from attnpin.compat import torch as internals


class Noting(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.names.append(func.__name__)
        return func(*args, **(kwargs or {}))


def test_function_modes_can_be_found_and_stepped_round():
    x = torch.ones(1)
    assert (internals.innermost_mode(), internals.function_modes_enabled()) == (None, False)
    with Noting() as outer, Noting() as inner:
        assert internals.open_mode(Noting) is internals.innermost_mode() is inner
        with internals.DisableTorchFunction():
            assert not internals.function_modes_enabled()
            x.cos()
        internals.without_innermost_mode(x.sin)
    assert (outer.names, inner.names) == (["sin"], [])


def test_observers_can_be_told():
    def observers(x):
        names = ("dispatch_modes_open", "is_jit_tracing", "is_transforming")
        seen.append([name for name in names if getattr(internals, name)()])
        seen[-1] += ["dual_level"] * (internals.dual_level() >= 0)
        return x

    seen, x = [], torch.ones(1)
    observers(x)
    with FlopCounterMode(display=False):
        observers(x)
        with internals.without_dispatch_modes():
            observers(x)
    torch.vmap(observers)(x)
    with forward_ad.dual_level():
        observers(x)
    assert seen == [[], ["dispatch_modes_open"], [], ["is_transforming"], ["dual_level"]]


def test_writes_and_views_can_be_told():
    x = torch.ones(2, 2)
    before = internals.version_of(x)
    x.T.add_(1)
    assert internals.version_of(x) > before
    assert (internals.base_of(x.T) is x, internals.base_of(x)) == (True, None)
    assert isinstance(torch.ops.aten.add, internals.OpOverloadPacket)


def test_an_assertion_fails():
    with pytest.raises(RuntimeError, match="why"):
        internals.assert_async(torch.tensor(False), "why")


def test_a_modules_tables_are_live():
    module, calls = nn.Sequential(nn.BatchNorm1d(2)), []
    handle = module.register_forward_hook(lambda *_: calls.append("given"))
    module._forward_hooks[handle.id] = lambda *_: calls.append("swapped")
    module(torch.ones(2, 2))
    handle.remove()
    assert (calls, module._forward_hooks, module._forward_pre_hooks) == (["swapped"], {}, {})
    norm = module._modules["0"]
    assert norm._parameters["bias"] is norm.bias
    assert norm._buffers["running_mean"] is norm.running_mean
    assert torch.compile(module)._modules["_orig_mod"] is module
    assert module._compiled_call_impl is None


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_a_constant_function_is_told_who_is_compiling(backend):
    traces = []

    @dynamo.constant
    def note():
        traces.append(dynamo.current_trace())

    def function(x):
        note()
        return x

    options = {"max_autotune": True} if backend == "inductor" else None
    torch.compiler.reset()
    torch.compile(function, backend=backend, options=options)(torch.ones(1))
    trace = traces[0]  # an empty graph is then run eagerly
    assert trace.compiler == backend
    assert backend != "inductor" or trace.inductor_options == options
    assert dynamo.current_trace() is None
    assert dynamo.inductor_default("max_autotune") is False
    assert dynamo.options_of_mode("max-autotune", None)["max_autotune"]
