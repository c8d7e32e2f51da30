"""What each token of a pass sees. Worked out once, where the pass enters a decoder."""

from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from torch import Tensor, nn

from attnpin.hf.documents import Documents
from attnpin.hf.refusals import require
from attnpin.records.threads import PerThread

if TYPE_CHECKING:
    from attnpin.hf.masks import Visibility
    from attnpin.hf.mixers import MixerStates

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

    def mixer_states(self, module: nn.Module) -> "MixerStates | None":
        """Those of a layer that mixes tokens without attention. None if this pass keeps none."""


class Layout(NamedTuple):
    real_BS: Tensor | None = None  # which of this pass's slots hold tokens; None if all do
    documents: Documents | None = None  # None if each row is one
    engine: Engine | None = None
    ranks_BS: Tensor | None = None  # real tokens before each in its document, if a layer needs them
    foreign: tuple[str, ...] = ()  # keywords of the caller's that mean nothing to the model

    @property
    def matters(self) -> bool:
        parts = (self.real_BS, self.documents, self.engine, self.ranks_BS)
        return any(part is not None for part in parts)


PLAIN = Layout()


class LayoutError(ValueError):
    """The model can't follow this batch's padding or packing, though it can another's."""


class Reading(NamedTuple):
    """What a model has found in its arguments, for the models inside it."""

    shape: Any  # batch and tokens
    layout: Layout
    dense: bool = False  # the caller spelled out what each query sees
    lead_B: Tensor | None = None  # see `positions.follow_cache`


class _OpenPass(PerThread):
    def __init__(self) -> None:  # not the class's attributes, or the second pass would recompile
        super().__init__()
        self.reading: Reading | None = None
        self.layout: Layout | None = None  # one that was sent, and that every layer must receive
        self.hidden: list[Tensor] | None = None  # each model's output, if `score` has asked


open_pass = _OpenPass()


def layout_of(keywords: dict[str, Any], layer: nn.Module) -> Layout:
    """The layout among a layer's keywords. Refuses the pass if it was lost on the way there."""
    layout = keywords.get(KEYWORD)
    if layout is not None:
        return layout
    lost = open_pass.layout
    if lost is not None:
        message = (
            f"This model doesn't pass its keywords on to {type(layer).__name__}, so that layer "
            "can't be told where documents start and which slots are padding. Give each document "
            "its own row, without padding."
        )
        if lost.documents is None or lost.ranks_BS is not None:
            raise LayoutError(message)
        require(~lost.documents.starts_BS[:, 1:].any(), LayoutError, message)
    return PLAIN
