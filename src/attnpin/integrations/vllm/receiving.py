"""An engine's side of a weight update: every tensor is accounted for, or the engine won't run."""

import json
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from attnpin.distributed.weights import WHOLE, Part
from attnpin.hf.parallel import shard_for_inference
from attnpin.integrations.vllm import adapters
from attnpin.integrations.vllm.manifest import (
    Manifest,
    adapter_of,
    dtype_named,
    plain_name,
    text_tensors,
)
from attnpin.integrations.vllm.options import Options
from attnpin.rl.precision import keep_head_in_float32


class Weights:
    def __init__(self, model: Any, dtype: torch.dtype, dummy: bool) -> None:
        self.model, self.dtype = model, dtype
        self.dummy = dummy  # so that even saved buffers, which trainers may leave out, are wanted
        self.autocast = self.float32_head = False
        self.adapters: dict[str, dict[str, Any]] = {}
        self.tuner: Any = None
        self.parts: dict[str, Part] = {}  # of each tensor that is split across ranks
        self.shapes: dict[str, list[int]] = {}  # whole
        self.awaited: set[str] = set()  # what an update that has begun still lacks
        self.begun: set[bool] = set()  # whether it has touched the adapters, the rest, or both
        self.index()

    @property
    def structure(self) -> str:
        """All that compiled code depends on, apart from the tensors' values."""
        shapes = {name: adapters.arithmetic(config) for name, config in self.adapters.items()}
        return json.dumps([self.autocast, self.float32_head, shapes], sort_keys=True)

    def start_with(self, options: Options, head_dtype: torch.dtype) -> None:
        if head_dtype not in (self.dtype, torch.float32):
            raise ValueError(f"head_dtype is {head_dtype}; it must be float32 or the model's own.")
        if options.autocast and self.dtype == torch.float32:
            raise ValueError("additional_config asks for autocast, which needs a 16-bit dtype.")
        self.autocast = options.autocast
        if options.adapter is not None:
            self.tuner, self.adapters = adapters.load(self.model, options.adapter)
        if head_dtype != self.dtype:
            self._widen_head()
        self.index()

    def split(self, group: Any) -> None:
        parts = shard_for_inference(self.model, group)
        self.parts = {plain_name(name): part for name, part in parts.items() if part.over}

    @property
    def is_split(self) -> bool:
        return bool(self.parts)

    def has_adapters(self, configs: adapters.Configs) -> bool:
        return adapters.are_alike(configs, self.adapters)

    def replace_adapters(self, configs: adapters.Configs) -> None:
        self.tuner, self.adapters = adapters.replace(self.model, self.tuner, configs), configs
        self.index()

    def dtype_of(self, name: str) -> torch.dtype:
        return self._find(plain_name(name)).dtype

    def check_all_but_adapters(self, manifest: Manifest) -> None:
        manifest.check_dtype(str(self.dtype))
        head = list(self.model.get_output_embeddings().parameters())
        self._check(manifest, of_adapters=False, widened=head if manifest.float32_head else [])

    def expect(self, manifest: Manifest) -> None:
        """Take on the trainer's adapters, head and autocast. Checks what it can before that."""
        self.check_all_but_adapters(manifest)
        self.autocast, self.dummy = manifest.autocast is not None, False
        if manifest.float32_head and not self.float32_head:
            self._widen_head()
        if not self.has_adapters(manifest.adapters):
            self.replace_adapters(manifest.adapters)
        self.awaited &= self.tensors.keys()
        self.awaited |= self._wanted(of_adapters=True)
        for name, (dtype, _) in manifest.parameters.items():
            if adapter_of(name) and self._find(name).dtype != dtype_named(dtype):
                self.tensors[name].data = self.tensors[name].data.to(dtype_named(dtype))
        self._check(manifest, of_adapters=True, widened=[])
        self.awaited |= {self.first_names[id(self.tensors[name])] for name in manifest.parameters}
        self.begun = {True} if manifest.adapters_only else {True, False}

    def load(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        for given_name, given in weights:
            name = plain_name(given_name)
            target = self._find(name)
            self._check_one(name, given.dtype, given.shape, target.dtype)
            first_name, given = self.first_names[id(target)], self.parts.get(name, WHOLE).of(given)
            if name != first_name and torch.equal(target, given.to(target)):
                continue  # a tied tensor, under its other name
            if isinstance(target, nn.Parameter):
                self._begin(of_adapters=adapter_of(name) is not None)
            with torch.no_grad():
                target.copy_(given)
            if name == first_name:
                self.awaited.discard(name)
            else:  # if the trainer's are not tied, its first name will not come again
                self.awaited.add(first_name)
            if not self.awaited:
                self.begun.clear()

    def note_discarded(self) -> None:
        self.awaited |= self._wanted(of_adapters=False) | self._wanted(of_adapters=True)

    def check_whole(self) -> None:
        if self.awaited:
            raise ValueError(
                f"The last weight update left out {_some(self.awaited)}, so the engine holds a mix "
                "of old and new weights. Send every parameter, or every adapter's."
            )

    def _begin(self, of_adapters: bool) -> None:
        # Adapters are always wanted: weights that had them merged in would get them twice.
        for part in {True, of_adapters} - self.begun:
            self.begun.add(part)
            self.awaited |= self._wanted(part)
        if self.dummy and not of_adapters:
            self.awaited |= self.saved_buffers
            self.dummy = False

    def index(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.first_names: dict[int, str] = {}
        for named in (self.model.named_parameters, self.model.named_buffers):
            for name, tensor in named(remove_duplicate=False):
                self.tensors[plain_name(name)] = tensor
                if plain_name(name) not in self.parts:
                    self.shapes[plain_name(name)] = list(tensor.shape)
                self.first_names.setdefault(id(tensor), plain_name(name))
        self.parameters, buffers = text_tensors(self.model)
        self.saved_buffers = buffers.keys() & set(map(plain_name, self.model.state_dict()))

    def _wanted(self, of_adapters: bool) -> set[str]:
        return {name for name in self.parameters if bool(adapter_of(name)) == of_adapters}

    def _find(self, name: str) -> Tensor:
        if name not in self.tensors:
            raise ValueError(
                f"The engine's {type(self.model).__name__} has no tensor named {name}. Start it "
                "from the trainer's checkpoint, and send weights with "
                "attnpin.integrations.vllm.update_weights, or under the model's own names."
            )
        return self.tensors[name]

    def _widen_head(self) -> None:
        self.model.get_output_embeddings().float()
        keep_head_in_float32(self.model)
        self.float32_head = True

    def _check(self, manifest: Manifest, of_adapters: bool, widened: list[Tensor]) -> None:
        sent = set()
        for name, (dtype, shape) in (manifest.parameters | manifest.buffers).items():
            if bool(adapter_of(name)) == of_adapters:
                target = self._find(name)
                held = torch.float32 if any(target is x for x in widened) else target.dtype
                self._check_one(name, dtype_named(dtype), shape, held)
                if name in manifest.parameters and dtype_named(dtype) != held:
                    raise ValueError(
                        f"{name} is {dtype} in the trainer and {held} in the engine. Load both "
                        "with from_pretrained(dtype=...), and give them the same head."
                    )
                if self.first_names[id(target)] in sent:
                    raise ValueError(
                        f"{name} is tied to {self.first_names[id(target)]} in the engine, but not "
                        "in the trainer. Give both the same tie_word_embeddings."
                    )
                sent.add(self.first_names[id(target)])
        missing = self._wanted(of_adapters) - sent
        if manifest.adapters_only and not of_adapters:
            missing = missing if self.dummy else missing & self.awaited
        if missing:
            raise ValueError(
                f"The update lacks {_some(missing)}. Start the engine from the trainer's "
                "checkpoint, and send adapters alone only to an engine that has the other weights."
            )

    def _check_one(
        self, name: str, dtype: torch.dtype, shape: Iterable[int], held: torch.dtype
    ) -> None:
        if list(shape) != self.shapes[name]:
            raise ValueError(
                f"{name} is {list(shape)} in the update and {self.shapes[name]} in "
                "the engine. Start the engine from the trainer's checkpoint."
            )
        if torch.promote_types(dtype, held) != held:
            raise ValueError(
                f"{name} is {dtype} in the update, which the engine's {held} would round. Start "
                "the engine in the trainer's dtype, or cast the tensor as the trainer does."
            )


def _some(names: set[str]) -> str:
    first = min(names)
    return first if len(names) == 1 else f"{first} and {len(names) - 1} other tensors"
