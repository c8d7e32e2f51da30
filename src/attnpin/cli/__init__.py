"""The `attnpin` command."""
