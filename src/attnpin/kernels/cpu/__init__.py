"""Our CPU kernels: thin operators over the C++ core."""
