"""The error that reaches the user as one line, and optional libraries that fail that way."""

import importlib
from types import ModuleType


class UserError(Exception):
    """A fault that the user can mend. The message names the cause and the fix."""


def require(module: str, extra: str) -> ModuleType:
    """Import a library that only one of this package's extras installs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(f'this needs {module} ({error}). In the checkout, run: pip install ".[{extra}]"') from None
