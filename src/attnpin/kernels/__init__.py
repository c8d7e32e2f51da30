"""Our own kernels."""

# Each goes up whenever the bits of any of that device type's kernels change.
_NUMERICS_VERSIONS = {"cpu": 1, "cuda": 1}


def numerics_version(device_type: str) -> int:
    """Which bits our kernels give on a "cpu" or "cuda" device. Lock files record it."""
    if device_type not in _NUMERICS_VERSIONS:
        raise ValueError(
            f"attnpin has no kernels for device type {device_type!r}. "
            f"Use one of {', '.join(_NUMERICS_VERSIONS)}."
        )
    return _NUMERICS_VERSIONS[device_type]
