"""Fused operators in place of transformers' code, wherever that is known to compute the same.

They round where the separate operators do. So a pass may fall back on those at any point, as it
does for code that is unknown, patched, hooked or being compiled, and keep its bits.
"""

from attnpin.hf.fusion.stand_in import apply_gate, forward_for

__all__ = ["apply_gate", "forward_for"]
