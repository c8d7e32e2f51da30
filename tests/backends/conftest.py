import pytest
from support import aten_mocks, flash_mocks


@pytest.fixture(scope="module")
def mocks():
    with flash_mocks.installed(), aten_mocks.installed():
        yield
