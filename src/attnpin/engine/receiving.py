"""An engine's tensors. Each that an update touches is accounted for, or the engine won't run."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from attnpin.distributed.weights import WHOLE, Part
from attnpin.engine.manifest import Manifest, adapter_of, plain_name, text_tensors
from attnpin.hf.checkpoints import CheckpointNames, Place

_SAME_CHECKPOINT = "Start the engine from the trainer's checkpoint"
_UNPROVEN = (
    "The engine's weights were loaded with no proof that they give the trainer's logits, and "
    "require_proof is set. Send them with attnpin's update_weights."
)


class Weights:
    """By the names that they have in a trainer."""

    def __init__(self, model: Any, shapes: dict[str, list[int]], parts: dict[str, Part]) -> None:
        self.model, self.shapes, self.parts = model, shapes, parts  # whole, and this rank's
        self.tensors = named_tensors(model)
        self.first_names = {id(x): name for name, x in reversed(self.tensors.items())}
        self.parameters, buffers = text_tensors(model)
        self.saved_buffers = buffers.keys() & set(map(plain_name, model.state_dict()))
        self.dummy = False  # if so even saved buffers, which trainers may leave out, are wanted
        self.awaited: set[str] = set()  # what an update that has begun still lacks
        self.pieces: dict[str, set[Place]] = {}  # those that have come of each stack of experts
        self.begun: set[bool] = set()  # whether it has touched the adapters, the rest, or both
        self.unproven: str | None = None  # why one of our own updates hasn't been accepted
        self.require_proof = False  # of the host's own updates too
        self.checksums: dict[str, dict[torch.dtype, int]] = {}

    def objection(self) -> str | None:
        """Why the engine must not sample."""
        if self.awaited:
            return (
                f"The last weight update left out {some(self.awaited)}, so the engine holds a mix "
                "of old and new weights. Send every parameter, or every adapter's."
            )
        if self.dummy:
            return "The engine was started with dummy weights. Update it before it samples."
        return self.unproven

    def check(self, manifest: Manifest) -> None:
        """That it lists these very tensors."""
        listed = set()
        for name, (_, shape) in (manifest.parameters | manifest.buffers).items():
            first_name = self.first_names[id(self._find(name))]
            self._check_shape(name, shape, self.shapes[name])
            if first_name in listed:
                raise ValueError(
                    f"{name} is tied to {first_name} in the engine, but not in the trainer. Give "
                    "both the same tie_word_embeddings."
                )
            listed.add(first_name)
        if missing := self.parameters.keys() - listed:
            raise ValueError(f"The update lacks {some(missing)}. {_SAME_CHECKPOINT}.")

    def holds_as(self, name: str, other: "Weights") -> bool:
        """Whether this has that tensor, and the same part of it."""
        alike = self.shapes.get(name) == other.shapes[name]
        return alike and self.parts.get(name) == other.parts.get(name)

    def expect(self, manifest: Manifest) -> None:
        self.awaited = {self.first_names[id(self.tensors[name])] for name in manifest.sent}
        self.begun, self.dummy = {True, False}, False
        self.unproven = "The engine is in the middle of a weight update, or the last one failed."
        self.pieces.clear()

    def load(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        """Casts as it copies. Returns the names of the tensors that were written to."""
        return {self._load(name, tensor) for name, tensor in weights}

    def note_discarded(self) -> None:
        self.awaited |= self.parameters.keys()

    @cached_property
    def _checkpoint(self) -> CheckpointNames:
        return CheckpointNames(self.model)

    def _load(self, given_name: str, given: Tensor) -> str:
        place = Place(given_name)
        if plain_name(given_name) not in self.tensors:
            place = self._checkpoint.find(given_name)
        name = plain_name(place.name)
        target, shape, part = self._find(name), self.shapes[name], self.parts.get(name, WHOLE)
        first_name, is_whole = self.first_names[id(target)], True
        if place.expert is None:
            self._check_shape(name, given.shape, shape)
            own, given = target, part.of(given)
            if name != first_name and torch.equal(target, given.to(target)):
                return name  # a tied tensor, under its other name
        else:
            whole = [shape[1] // place.pieces, *shape[2:]] if place.expert < shape[0] else []
            self._check_shape(given_name, given.shape, whole)
            # Nothing, on a rank that hasn't this expert.
            index = place.expert - part.start
            own = target[max(index, 0) : max(index + 1, 0)].chunk(place.pieces, 1)[place.piece]
            self.pieces.setdefault(name, set()).add(place)
            is_whole = len(self.pieces[name]) == shape[0] * place.pieces
        if isinstance(target, nn.Parameter):
            self._begin(of_adapters=adapter_of(name) is not None)
        if self.require_proof:
            self.unproven = self.unproven or _UNPROVEN
        own.detach().copy_(given.detach())
        self.checksums.pop(first_name, None)
        if name == first_name and is_whole:
            self.awaited.discard(name)
            self.pieces.pop(name, None)
        else:  # if the trainer's are not tied, its first name will not come again
            self.awaited.add(first_name)
        if not self.awaited:
            self.begun.clear()
        return name

    def _begin(self, of_adapters: bool) -> None:
        if not self.begun:  # the host's own update, which brings no proof
            self.unproven = None
        # Adapters are always wanted: weights that had them merged in would get them twice.
        for part in {True, of_adapters} - self.begun:
            self.begun.add(part)
            self.awaited |= {name for name in self.parameters if bool(adapter_of(name)) == part}
        if self.dummy and not of_adapters:
            self.awaited |= self.saved_buffers
            self.dummy = False

    def _find(self, name: str) -> Tensor:
        if name not in self.tensors:
            raise ValueError(
                f"The engine's {type(self.model).__name__} has no tensor named {name}. "
                f"{_SAME_CHECKPOINT}, and send weights with attnpin's update_weights, or under "
                "the model's own names."
            )
        return self.tensors[name]

    def _check_shape(self, name: str, given: Iterable[int], held: list[int]) -> None:
        if list(given) != held:
            raise ValueError(
                f"{name} is {list(given)} in the update and {held or 'absent'} in the engine. "
                f"{_SAME_CHECKPOINT}."
            )


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    every = (model.named_parameters, model.named_buffers)
    return {plain_name(name): x for named in every for name, x in named(remove_duplicate=False)}


def some(names: Iterable[str]) -> str:
    first, *others = sorted(names)
    return f"{first} and {len(others)} other tensors" if others else first
