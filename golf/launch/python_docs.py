"""Real text that every machine has offline: the standard library's documentation strings and sources."""

import ast
import json
import random
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path

SKIPPED = {"site-packages", "dist-packages", "test", "tests", "idlelib", "lib2to3", "encodings", "pydoc_data"}
SOURCE_CHARACTERS = 3000


def _docstrings(source: str) -> str:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tree = ast.parse(source)
    nodes = (node for node in ast.walk(tree) if isinstance(node, (ast.Module, ast.ClassDef, ast.FunctionDef)))
    return "\n".join(filter(None, map(ast.get_docstring, nodes)))


def _documents() -> Iterator[str]:
    """One for each module: its documentation, then the end of its source."""
    root = Path(sysconfig.get_path("stdlib"))
    paths = [*root.glob("*.py"), *(p for d in root.iterdir() if d.name not in SKIPPED for p in d.glob("**/*.py"))]
    for path in sorted(path for path in paths if SKIPPED.isdisjoint(path.relative_to(root).parts)):
        try:
            source = path.read_text(encoding="utf-8")
            text = f"{_docstrings(source)}\n{source[-SOURCE_CHARACTERS:]}"
        except (SyntaxError, ValueError):
            continue
        if len(text) > 200:
            yield text


def write_python_docs(path: Path) -> None:
    """Write JSON Lines, shuffled so that the first documents make a fair validation set."""
    documents = list(_documents())
    random.Random(0).shuffle(documents)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in documents), encoding="utf-8")
