"""Models that are wrapped, sharded or split across ranks."""
