"""Differentiable operators whose rows keep their bits in any batch."""
