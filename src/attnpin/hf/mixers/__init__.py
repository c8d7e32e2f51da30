"""Layers that mix tokens without attention: gated delta nets, Mamba-2 and short convolutions.

In transformers, such a layer does its mixing through a few helper functions, and all else one token
at a time. Its stand-in runs the layer's own code under the guard, with our operators as helpers.
"""

from attnpin.hf.mixers.stand_in import forward_for, state_shapes
from attnpin.hf.mixers.states import MixerStates

__all__ = ["MixerStates", "forward_for", "state_shapes"]
