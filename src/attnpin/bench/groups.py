"""What `attnpin bench --only` chooses among."""

from collections.abc import Callable, Iterator

from attnpin.bench import attention, models, recurrent
from attnpin.bench.attention import Sizes
from attnpin.bench.dispatch import dispatch
from attnpin.bench.padding import padding
from attnpin.bench.work import Work

Group = Callable[[Sizes], Iterator[Work]]

# Their baselines are transformers' own code.
WITH_TRANSFORMERS: dict[str, Group] = {
    "delta": recurrent.delta_rule,
    "mamba2": recurrent.mamba2,
    "conv": recurrent.convolution,
    "hybrid": models.hybrid,
}
GROUPS: dict[str, Group] = {
    **attention.GROUPS,
    "padding": padding,
    "dispatch": dispatch,
    **WITH_TRANSFORMERS,
}
