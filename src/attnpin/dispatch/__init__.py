"""The call, its checks, and the choice of a backend."""
