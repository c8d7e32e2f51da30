"""Our GPU kernels. `operators` is the one module here that loads without the triton package.

Triton gives annotations a meaning of its own, so functions that run on the device have none but
`tl.constexpr`, and their files tell mypy so.
"""
