"""Where a tensor that is named as in a checkpoint lies in the model."""

import re
from typing import Any, NamedTuple

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, rename_source_key

_STACKING = (["MergeModulelist"], ["MergeModulelist", "Concatenate"])


class Place(NamedTuple):
    name: str
    expert: int | None = None  # if it is one expert's part of a stack
    piece: int = 0  # of that expert's rows, as `up_proj` is the second in `gate_up_proj`
    pieces: int = 1


class CheckpointNames:
    def __init__(self, model: Any) -> None:
        every = get_model_conversion_mapping(model)
        self.converters = [each for each in every if isinstance(each, WeightConverter)]
        self.renamings = [each for each in every if not isinstance(each, WeightConverter)]

    def find(self, given: str) -> Place:
        """A name that takes any other conversion comes back as it is."""
        name, pattern = rename_source_key(given, self.renamings, self.converters)
        if pattern is None:
            return Place(name)
        converter = next(each for each in self.converters if pattern in each.source_patterns)
        kinds = [type(operation).__name__ for operation in converter.operations]
        expert = re.search(r"experts\.(\d+)\.", given)
        if expert is None or kinds not in _STACKING:
            return Place(given)
        if [operation.dim for operation in converter.operations] != [0, 1][: len(kinds)]:
            return Place(given)
        sources = converter.source_patterns
        return Place(name, int(expert[1]), sources.index(pattern), len(sources))
