"""One attention call for PyTorch."""
