"""A pytest plug-in that keeps the tests which use the GPU. The others need no GPU's minutes."""

import pytest


def uses_gpu(item: pytest.Function) -> bool:
    """By its marker, by the fixture `device`, if only through another, or by its file's word."""
    asks = item.get_closest_marker("gpu") is not None or "device" in item.fixturenames
    return asks or getattr(item.module, "DEVICE", None) == "cuda"


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Function]) -> None:
    config.hook.pytest_deselected(items=[item for item in items if not uses_gpu(item)])
    items[:] = filter(uses_gpu, items)
