import pytest


@pytest.fixture(autouse=True)
def quick_kernels(narrow_strips):
    """The shipped tilings are tested with the ops."""
