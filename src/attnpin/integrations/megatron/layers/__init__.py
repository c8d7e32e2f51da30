"""Stand-ins for Megatron's layers, with the arithmetic of a pinned transformers model.

S slots of a sequence, B batch, T tokens, H heads, D a head's width, V vocabulary.
"""
