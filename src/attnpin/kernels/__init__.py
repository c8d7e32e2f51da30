"""Our own kernels."""

# Goes up whenever any of our kernels' bits change. Lock files record it.
NUMERICS_VERSION = 1
