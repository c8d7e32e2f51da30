"""Benchmarks that run attnpin and its peers side by side."""
