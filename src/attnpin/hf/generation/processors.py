"""Show transformers' processors and criteria R of a batch's rows, with S slots and V logits."""

import copy
from typing import Any

import torch
import transformers
from torch import Tensor, nn

# transformers' processors and criteria that treat each row by itself, wherever it lies in a batch.
_ROW_BY_ROW_NAMES = """
    TemperatureLogitsWarper TopKLogitsWarper TopPLogitsWarper TopHLogitsWarper MinPLogitsWarper
    TypicalLogitsWarper EpsilonLogitsWarper EtaLogitsWarper LogitNormalization
    RepetitionPenaltyLogitsProcessor NoRepeatNGramLogitsProcessor NoBadWordsLogitsProcessor
    SequenceBiasLogitsProcessor SuppressTokensLogitsProcessor SuppressTokensAtBeginLogitsProcessor
    MinLengthLogitsProcessor MinNewTokensLengthLogitsProcessor ExponentialDecayLengthPenalty
    ForcedBOSTokenLogitsProcessor ForcedEOSTokenLogitsProcessor InfNanRemoveLogitsProcessor
    EosTokenCriteria MaxLengthCriteria StopStringCriteria
"""
ROW_BY_ROW = {getattr(transformers, name, None) for name in _ROW_BY_ROW_NAMES.split()}


def are_stock(callables: Any) -> bool:
    return all(type(each) in ROW_BY_ROW for each in callables)


def can_end_early(criteria: Any) -> bool:
    return any(type(each) is not transformers.MaxLengthCriteria for each in criteria)


def processed(
    processors: Any, real_BP: Tensor, ids_RS: Tensor, rows_R: Tensor, scores_RV: Tensor
) -> Tensor:
    """A processor may work in place."""
    for processor in processors:
        if isinstance(processor, transformers.RepetitionPenaltyLogitsProcessor):
            scores_RV = _for_rows(processor, rows_R)(_unpadded(ids_RS, real_BP[rows_R]), scores_RV)
        else:
            scores_RV = processor(ids_RS, scores_RV)
    return scores_RV


def _unpadded(ids_RS: Tensor, real_RP: Tensor) -> Tensor:
    """Padding is replaced by a token that is penalised anyway, so that it has no effect."""
    real_RS = nn.functional.pad(real_RP, (0, ids_RS.shape[1] - real_RP.shape[1]), value=True)
    return torch.where(real_RS, ids_RS, ids_RS[:, -1:])


def _for_rows(penalty: Any, rows_R: Tensor) -> Any:
    """`generate` tells it how much padding each row of the whole batch has."""
    if isinstance(penalty.prompt_ignore_length, Tensor):
        penalty = copy.copy(penalty)
        penalty.prompt_ignore_length = penalty.prompt_ignore_length.to(rows_R.device)[rows_R]
    return penalty
