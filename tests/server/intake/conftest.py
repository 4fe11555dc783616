import pytest

from tests.support.wire import negation


@pytest.fixture(scope="session")
def call():
    return negation()
