"""Our GPU kernels. Their modules import Triton, so load them only when needed."""
