import pytest
from support import aten_doubles, flash_doubles


@pytest.fixture(scope="module")
def doubles():
    with flash_doubles.installed(), aten_doubles.installed():
        yield
