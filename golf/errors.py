"""The error that reaches the user as one line, and optional libraries that fail that way."""

import importlib
import sys
from types import ModuleType

OTHER_SCRIPT = "golf_script"  # The module name of a script that the user named, and that is not the installed one.


class UserError(Exception):
    """A fault that the user can mend. The message names the cause and the fix."""


def user_errors(*others: type[Exception]) -> tuple[type[Exception], ...]:
    """For `except`: UserError and `others`. A script never imports golf, so each that is loaded has its own class."""
    scripts = [sys.modules.get(name) for name in ("train_gpt", OTHER_SCRIPT)]
    theirs = [script.UserError for script in scripts if script and hasattr(script, "UserError")]
    return (UserError, *theirs, *others)


def require(module: str, extra: str) -> ModuleType:
    """Import a library that only one of this package's extras installs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(f'this needs {module} ({error}). In the checkout, run: pip install ".[{extra}]"') from None
