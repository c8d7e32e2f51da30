"""What each token of a pass sees. Worked out once, where the pass enters a decoder."""

import threading
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from torch import Tensor, nn
from torch.compiler import is_compiling

from attnpin.hf.documents import Documents

if TYPE_CHECKING:
    from attnpin.hf.masks import Visibility

# The keyword under which a layout travels to the layers. Being an argument, it survives any
# checkpointing, and Dynamo can follow it.
KEYWORD = "attnpin_layout"


class Engine(Protocol):
    """An inference engine, which lays out the sequences and keeps their caches itself."""

    def attend(
        self,
        module: nn.Module,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        seen: "Visibility",
        options: dict[str, Any],
    ) -> Tensor:
        """Takes and gives `[1, T, H, D]`. `options` are keywords of `attnpin.attention`."""


class Layout(NamedTuple):
    real_BS: Tensor | None = None  # which of this pass's slots hold tokens; None if all do
    documents: Documents | None = None  # None if each row is one
    engine: Engine | None = None


PLAIN = Layout()


class _Open(threading.local):
    layout: Layout | None = None  # that of the eager pass that this thread is in


open_pass = _Open()


def layout_of(keywords: dict[str, Any], layer: nn.Module) -> Layout:
    """The layout among a layer's keywords. Refuses the pass if it was lost on the way there."""
    layout = keywords.get(KEYWORD)
    if layout is not None:
        return layout
    lost = None if is_compiling() else open_pass.layout
    if lost is not None:
        raise ValueError(
            f"This model doesn't pass its keywords on to {type(layer).__name__}, so that layer "
            "can't be told where documents start and which slots are padding. Give each document "
            "its own row, without padding."
        )
    return PLAIN
