"""How many bytes a rank sends, from the collectives that it calls."""

from typing import Any

from torch import distributed
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from attnpin.bench.work import Run

_SEND_NOTHING = ("wait_tensor", "_wrap_tensor_autograd", "barrier")


def bytes_sent(run: Run) -> int:
    """With the algorithms that send least, such as rings. Every group must hold all the ranks."""
    with _Counter() as counter:
        run()
    return round(counter.sent)


class _Counter(TorchDispatchMode):
    sent = 0.0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # it comes back as the collectives that it turns into
        if "c10d" in func.namespace:
            self.sent += _sent(func.overloadpacket.__name__, args)
        return func(*args, **(kwargs or {}))


def _sent(name: str, args: Any) -> float:
    ranks = distributed.get_world_size()
    others = (ranks - 1) / ranks
    match name:
        case "all_reduce" | "all_reduce_":
            return 2 * others * args[0].nbytes
        case "allreduce_":
            return 2 * others * sum(x.nbytes for x in args[0])
        case "all_gather_into_tensor":
            return (ranks - 1) * args[0].nbytes
        case "_allgather_base_":
            return others * args[0].nbytes
        case "reduce_scatter_tensor":
            return others * args[0].nbytes
        case "alltoall_base_":
            rows, sizes = args[1], args[4]
            return rows.nbytes * (1 - sizes[distributed.get_rank()] / max(len(rows), 1))
    if name in _SEND_NOTHING:
        return 0
    raise NotImplementedError(f"The benchmark can't count the bytes of {name}.")
