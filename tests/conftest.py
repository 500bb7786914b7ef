import pytest


@pytest.fixture(params=["cpu"])
def device(request):
    """The name of each device that a test should pass on."""
    return request.param
