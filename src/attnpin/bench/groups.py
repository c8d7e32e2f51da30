"""What `attnpin bench --only` chooses among."""

from collections.abc import Callable, Iterator
from typing import Any

from attnpin.bench import attention, llama_cpp, models, recurrent, rl
from attnpin.bench.attention import Sizes
from attnpin.bench.dispatch import dispatch
from attnpin.bench.linear import linear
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
    "linear": linear,
    "padding": padding,
    "dispatch": dispatch,
    **WITH_TRANSFORMERS,
}
COUNTS = "counts"  # which times nothing, and needs transformers too
LLAMA_CPP = "llama.cpp"
# These take the model that is given, in float32.
WITH_MODEL: dict[str, Callable[[Any, Sizes], Iterator[Work]]] = {
    "model": lambda loaded, sizes: models.model_work(loaded, sizes.dtypes),
    "rl": lambda loaded, sizes: rl.rl_work(loaded),
    LLAMA_CPP: lambda loaded, sizes: llama_cpp.llama_cpp_work(loaded, sizes.dtypes),
}
