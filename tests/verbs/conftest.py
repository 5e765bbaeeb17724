import pytest

from tests.verbs.steps import MAIN, TARGETS


@pytest.fixture(params=MAIN)
def target(request, folder):
    name, options = TARGETS[request.param]
    return folder / name, options
