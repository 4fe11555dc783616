import pytest

from tests.wire import negation


@pytest.fixture(scope="session")
def call():
    return negation()
