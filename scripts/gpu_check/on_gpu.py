"""A pytest plug-in that keeps the tests which use the GPU. The others need no GPU's minutes."""

import pytest


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Function]) -> None:
    """Such a test has the marker `gpu`, or takes the fixture `device`, if only through another."""
    kept = [x for x in items if "device" in x.fixturenames or x.get_closest_marker("gpu")]
    config.hook.pytest_deselected(items=[x for x in items if x not in kept])
    items[:] = kept
