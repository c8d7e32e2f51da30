"""Attributes by which a split model's modules tell `attnpin.accumulating` what they need."""

STEPS = "_attnpin_completing"  # what to run around its calls meanwhile
# On one whose weights every "tp" rank runs on its own heads: whether this rank's count.
HEADS = "_attnpin_counts_heads"
OBJECTION = "_attnpin_objection"  # why its gradients can't be those of one process
TOKENS = "_attnpin_token_group"  # on a decoder: the ranks that share out its tokens
