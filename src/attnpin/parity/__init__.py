"""Checks that a model keeps the guarantee, and lock files that record it."""
