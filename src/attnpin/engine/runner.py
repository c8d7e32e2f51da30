"""Run a pinned model on a flat row of T tokens, whose caches an engine keeps."""

from typing import Any

from torch import Tensor

from attnpin.engine import flat
from attnpin.hf.language import takes, without_router_loss
from attnpin.hf.layout import KEYWORD, Engine, Layout


class Runner:
    def __init__(self, root: Any) -> None:
        self.root, self.first_position = root, flat.first_position(root)
        self.keywords = {"use_cache": False, "return_dict": True, **without_router_loss(root)}
        self.picks_tokens = takes(root, "logits_to_keep")

    def hidden(self, engine: Engine, ids_T: Tensor, positions_T: Tensor) -> Tensor:
        """`[T, H]`, for an engine that runs the head apart."""
        return self._call(self.root.base_model, engine, ids_T, positions_T)[0][0]

    def logits(
        self, engine: Engine, ids_T: Tensor, positions_T: Tensor, kept_N: Tensor | None = None
    ) -> Tensor:
        """`[T, V]`, or `[N, V]` for the tokens at these places."""
        if kept_N is not None and self.picks_tokens:
            return self._call(self.root, engine, ids_T, positions_T, logits_to_keep=kept_N).logits[
                0
            ]
        logits_TV = self._call(self.root, engine, ids_T, positions_T).logits[0]
        return logits_TV if kept_N is None else logits_TV[kept_N]

    def _call(
        self, model: Any, engine: Engine, ids_T: Tensor, positions_T: Tensor, **more: Any
    ) -> Any:
        if self.first_position:
            positions_T = positions_T + self.first_position
        more[KEYWORD] = Layout(engine=engine)
        return model(
            input_ids=ids_T[None].long(), position_ids=positions_T[None], **self.keywords, **more
        )
