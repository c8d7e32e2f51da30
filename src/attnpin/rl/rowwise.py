"""Which processors and criteria can be shown just some of a batch's rows."""

import transformers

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
