"""Makes any module invariant. Imports no optional package."""
