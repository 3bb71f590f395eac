"""A script's definitions, with their lines and sections. It reads the text and runs nothing."""

import ast
import hashlib
import re
from collections.abc import Iterator
from typing import NamedTuple

SECTION = re.compile(r"# ---- (\w+)")


class Definition(NamedTuple):
    name: str  # A method's is Class.method.
    line: int
    section: str
    lines: dict[int, str]  # Its own, by number: a class's leave out its methods'.

    @property
    def digest(self) -> str:
        """Blank lines and lines of comment do not count."""
        code = [line.rstrip() for line in self.lines.values() if line.strip() and not line.lstrip().startswith("#")]
        return hashlib.sha256("\n".join(code).encode()).hexdigest()[:8]


def _span(node: ast.stmt) -> range:
    first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
    return range(first, (node.end_lineno or node.lineno) + 1)


def _name(node: ast.stmt) -> str:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return node.name
    if isinstance(node, ast.Assign | ast.AnnAssign):
        target = node.targets[0] if isinstance(node, ast.Assign) else node.target
        return ast.unparse(target).strip("()")
    return "imports" if isinstance(node, ast.Import | ast.ImportFrom) else "top-level code"


def _parts(tree: ast.Module) -> Iterator[tuple[str, int, list[int]]]:
    for node in tree.body:
        methods = (
            [part for part in node.body if isinstance(part, ast.FunctionDef)] if isinstance(node, ast.ClassDef) else []
        )
        theirs = {number for method in methods for number in _span(method)}
        yield _name(node), node.lineno, [number for number in _span(node) if number not in theirs]
        yield from ((f"{_name(node)}.{method.name}", method.lineno, list(_span(method))) for method in methods)


def definitions(source: str) -> dict[str, Definition]:
    """Statements that share a name count as one."""
    lines = dict(enumerate(source.split("\n"), 1))
    headings = {number: found[1] for number, line in lines.items() if (found := SECTION.match(line))}
    found_so_far: dict[str, Definition] = {}
    for name, line, numbers in _parts(ast.parse(source)):
        section = headings.get(max((number for number in headings if number < line), default=0), "")
        definition = found_so_far.setdefault(name, Definition(name, line, section, {}))
        definition.lines.update({number: lines[number] for number in numbers})
    return found_so_far
