import os

import pytest


def unavailable(what):
    """A skip on a contributor's machine. In CI nothing may go untested."""
    if os.environ.get("CI"):
        pytest.fail(f"needed in CI, but unavailable: {what}", pytrace=False)
    pytest.skip(what)
