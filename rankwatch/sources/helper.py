"""Runs a module of this package in a process of its own, which can be killed and then is gone."""

import os
import sys


def helper_command(module: str, *arguments: object) -> list[str]:
    """It calls the module's `main`, and imports only from where this process does."""
    paths = [each for each in sys.path if os.path.isabs(each)]
    program = (
        f"import sys; sys.path[:] = {paths!r}; from {module} import main; main(*{arguments!r})"
    )
    return [sys.executable, "-I", "-c", program]
