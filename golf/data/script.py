"""train_gpt.py, whose readers of shards and tokenizers the data commands share."""

import importlib
from types import ModuleType


def script() -> ModuleType:
    """Imported on first use: it loads torch, which workers do not need and a mistyped option should not wait for."""
    return importlib.import_module("train_gpt")
