"""Our GPU kernels. `operators` is the one module here that loads without the triton package."""
