"""Ranks that disagree, or of which one fails, all raise, before a collective can hang."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, distributed, nn

from attnpin.compat.torch import fsdp_group
from attnpin.distributed.describing import differences, digest_of, in_words
from attnpin.distributed.fsdp import compute_device, is_unit
from attnpin.invariance.weights import SPLIT_MARK

if TYPE_CHECKING:
    from attnpin.distributed.groups import Group

Values = Mapping[str, Any]
_TOLD = "_attnpin_told"  # on an error: the peers that know of it, and are not to be met again
_SAME_CALLS = (
    'Ranks that differ only along "tp", "cp" or "ep" must make the same calls with the same '
    'arguments: deal out the data by mesh.get_local_rank("dp"). All must have one pin and adapter.'
)


class _Report(NamedTuple):
    rank: int
    own: dict[str, str]
    common: dict[str, str]
    error: str | None


class Peers:
    """The ranks that must make a call together. With none, every method does nothing.

    Every exchange is the same collective, so a rank that has failed meets the others wherever they
    have got to.
    """

    def __init__(
        self,
        replica: "Group | None",  # they hold one batch
        sharers: "Group | None",  # they hold other batches, and parts of the same weights
        device: torch.device,
        remedy: str = _SAME_CALLS,
    ) -> None:
        self.replica, self.sharers, self.device, self.remedy = replica, sharers, device, remedy

    def __bool__(self) -> bool:
        return self.replica is not None or self.sharers is not None

    def meet(
        self,
        own: Values | None = None,
        common: Values | None = None,
        busy: bool = False,
        error: Exception | None = None,
    ) -> bool:
        """Whether any is `busy`. `own` must be alike within a replica, and `common` on all."""
        if not self:
            return busy
        own, common = (own or {} if self.replica is not None else {}), common or {}
        flags = [torch.full((), int(x), device=self.device) for x in (busy, error is not None)]
        digests = [digest_of(values, self.device) for values in (own, common)]
        table = torch.stack([*digests, *flags])
        for group in (self.replica, self.sharers):
            table = table[None] if group is None else group.gather(table[None], 0, [1] * group.size)
        replicas = table.tolist()
        everyone = [rank for replica in replicas for rank in replica]
        alike = all(len({(x[0], x[2]) for x in replica}) == 1 for replica in replicas)
        if alike and len({x[1] for x in everyone}) == 1 and not any(x[3] for x in everyone):
            return any(x[2] for x in everyone)
        said = None if error is None else f"{type(error).__name__}: {error}"
        found = self._explain(
            _Report(distributed.get_rank(), in_words(own), in_words(common), said)
        )
        vars(found or error).setdefault(_TOLD, []).append(self._groups())
        if found is not None:
            raise found
        return False

    def _groups(self) -> list[Any]:
        return [group and group.process_group for group in (self.replica, self.sharers)]

    @contextmanager
    def together(self, own: Values | None = None, common: Values | None = None) -> Iterator[None]:
        """If the block raises on any rank, it does on all."""
        try:
            yield
        except Exception as error:
            # The others are then in the middle of a pass, and end sooner if this rank does.
            is_fatal = isinstance(error, torch.OutOfMemoryError)
            if not is_fatal and self._groups() not in vars(error).get(_TOLD, ()):
                self.meet(own, common, error=error)
            raise
        self.meet(own, common)

    @contextmanager
    def in_step(self, root: nn.Module, idle_pass: Callable[[], object]) -> Iterator[None]:
        """Meet before each pass. Sharers gather weights in each, so all must run as many."""
        handle = root.register_forward_pre_hook(self._announce, prepend=True, with_kwargs=True)
        try:
            yield
        finally:
            handle.remove()
        while self.meet():
            idle_pass()

    def from_first_rank(self, x: Tensor) -> Tensor:
        """For random numbers that a replica's ranks must share."""
        if self.replica is None:
            return x
        shared = x.to(self.device, copy=True)
        self.replica.broadcast(shared)
        return shared.to(x.device)

    def _announce(self, root: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        self.meet({"the tokens drawn": kwargs.get("input_ids")}, busy=True)

    def _explain(self, mine: _Report) -> ValueError | None:
        """None on a rank whose own error says it all."""
        replicas: Any = mine
        for group in (self.replica, self.sharers):
            replicas = [replicas] if group is None else group.gather_objects(replicas)
        everyone: list[_Report] = [report for replica in replicas for report in replica]
        lines = differences({x.rank: x.common for x in everyone if x.common})
        who = "The ranks"
        for index, replica in enumerate(replicas):
            if not lines and (lines := differences({x.rank: x.own for x in replica if x.own})):
                who += f' of "dp" replica {index}' * (len(replicas) > 1)
        failed = next((x for x in everyone if x.error), None)
        if lines or failed is None:
            lines = lines or ["  some have stopped sampling, or are in another call"]
            return ValueError("\n".join([f"{who} disagree.", *lines, self.remedy]))
        return None if mine.error else ValueError(f"Rank {failed.rank} raised {failed.error}")


def peers_of(model: nn.Module, synced: bool | None = None) -> Peers:
    """`synced` is `generate`'s `synced_gpus`: whether weights are shared, if the caller says."""
    if not (
        isinstance(model, nn.Module) and distributed.is_available() and distributed.is_initialized()
    ):
        return Peers(None, None, torch.device("cpu"))
    from attnpin.distributed.groups import Group  # a build of torch may have no collectives

    ranks = ranks_of(model)
    groups = (fsdp_group(module) for module in model.modules() if is_unit(module))
    shared = next(filter(None, groups), distributed.group.WORLD if synced else None)
    sharers = None if shared is None or synced is False else Group(shared)
    device = compute_device(model) if ranks is None else ranks.device
    return Peers(ranks and ranks.replica, sharers, device)


@contextmanager
def already_agreed(model: nn.Module) -> Iterator[None]:
    """A split model's passes don't compare their arguments again, which would wait for the host."""
    ranks = ranks_of(model)
    if ranks is None:
        yield
        return
    before, ranks.agreed = ranks.agreed, True
    try:
        yield
    finally:
        ranks.agreed = before


def ranks_of(model: nn.Module) -> Any:
    return next((vars(m)[SPLIT_MARK] for m in model.modules() if SPLIT_MARK in vars(m)), None)
