"""A pinned model run on a flat row of tokens, with a cache that the caller owns."""
