"""One file per backend: its limits as data, and its adapter."""
