"""Whether a readable source is the program inside a packed file. Neither is run."""

import ast
import functools
from collections.abc import Iterator
from pathlib import Path

import python_minifier

from golf.errors import UserError
from golf.files import read_text
from golf.script.minify import Function, minify
from golf.script.pack import packer_stamp, unpack

Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
Scope = dict[str, object]  # What stands for each name that it binds.


def _own_nodes(scope: ast.AST) -> Iterator[ast.AST]:
    """Those whose names belong to this scope, and the scopes directly inside it."""
    for node in ast.iter_child_nodes(scope):
        yield node
        if isinstance(node, Comprehension):  # `:=` in one binds outside it.
            yield from (inner.target for inner in ast.walk(node) if isinstance(inner, ast.NamedExpr))
        elif not isinstance(node, Function | ast.Lambda | ast.ClassDef):
            yield from _own_nodes(node)


def _bound_by(node: ast.AST) -> str | None:
    if isinstance(node, ast.Name):
        return None if isinstance(node.ctx, ast.Load) else node.id
    if isinstance(node, ast.alias):
        return node.asname or node.name.partition(".")[0]
    if isinstance(node, ast.arg):
        return node.arg
    return node.name if isinstance(node, Function | ast.ClassDef | ast.ExceptHandler) else None


def _public_names(scope: ast.AST, nodes: list[ast.AST]) -> set[str | None]:
    """Those that other code can spell: a class's attributes, and arguments that can be given by keyword."""
    if isinstance(scope, ast.ClassDef):
        return set(map(_bound_by, nodes))
    if isinstance(scope, Function | ast.Lambda):
        return {argument.arg for argument in (*scope.args.args, *scope.args.kwonlyargs)}
    return set()


def _scope(node: ast.AST, depth: int) -> Scope:
    """Private names are numbered in the order in which they are bound, which no renaming changes."""
    nodes = list(_own_nodes(node))
    if isinstance(node, Comprehension):
        nodes = [inner for loop in node.generators for inner in ast.walk(loop.target)]
    outer = {name for inner in nodes if isinstance(inner, ast.Global | ast.Nonlocal) for name in inner.names}
    names = dict.fromkeys(name for name in map(_bound_by, nodes) if name and name not in outer)
    public = _public_names(node, nodes)
    return {name: (depth, name if name in public else number) for number, name in enumerate(names)}


def _resolved(name: str, scopes: list[Scope]) -> object:
    return next((scope[name] for scope in reversed(scopes) if name in scope), name)


def _fields(node: ast.AST, scopes: list[Scope]) -> dict[str, object]:
    fields: dict[str, object] = dict(ast.iter_fields(node))
    if isinstance(node, ast.Global | ast.Nonlocal):
        fields["names"] = [_resolved(name, scopes) for name in node.names]
    elif name := node.id if isinstance(node, ast.Name) else _bound_by(node):
        spelling = next(key for key in ("id", "asname", "arg", "name") if key in fields)
        fields[spelling] = _resolved(name, scopes)
    return fields


def _evaluated_outside(node: ast.AST) -> list[ast.AST]:
    """The parts of a scope's statement that belong to the scope around it."""
    if isinstance(node, Comprehension):
        return [node.generators[0].iter]
    parts = [*getattr(node, "decorator_list", ()), *getattr(node, "bases", ()), getattr(node, "returns", None)]
    if isinstance(node, Function | ast.Lambda):
        annotations = [inner.annotation for inner in ast.walk(node.args) if isinstance(inner, ast.arg)]
        parts += [*node.args.defaults, *node.args.kw_defaults, *annotations]
    return [part for part in parts if part]


class Shape:
    """A program as a tree in which each name is replaced by what it refers to."""

    def __init__(self) -> None:
        self.outside: dict[ast.AST, tuple[list[Scope], list[Scope]]] = {}

    def of(self, node: object, scopes: list[Scope], enclosing: list[Scope]) -> object:
        """`enclosing` is what a function defined here would see, which leaves out a class's own names."""
        if isinstance(node, list):
            return [self.of(item, scopes, enclosing) for item in node]
        if not isinstance(node, ast.AST):
            return repr(node)
        scopes, enclosing = self.outside.get(node, (scopes, enclosing))
        fields = _fields(node, scopes)
        if isinstance(node, ast.Module | Function | ast.Lambda | ast.ClassDef | Comprehension):
            self.outside |= dict.fromkeys(_evaluated_outside(node), (scopes, enclosing))
            scopes = [*enclosing, _scope(node, len(enclosing))]
            enclosing = [*enclosing, {}] if isinstance(node, ast.ClassDef) else scopes
        return type(node).__name__, [self.of(value, scopes, enclosing) for value in fields.values()]


def _shape(text: str) -> object:
    rewritten = python_minifier.minify(text, rename_locals=False, hoist_literals=False, remove_annotations=False)
    return Shape().of(ast.parse(rewritten), [], [])


def same_program(first: str, second: str) -> bool:
    """Whether two minified texts differ only in private names, or in what this minifier would still rewrite."""
    return _shape(first) == _shape(second)


@functools.lru_cache(maxsize=1)  # `golf record` asks, and then verifies its draft.
def _packs_to(source: str, packed: str, name: str) -> bool | None:
    inside = unpack(packed, Path(name))
    try:
        small = minify(source) + "\n"
    except (SyntaxError, ValueError) as error:
        raise UserError(f"this Python cannot read the source: {error}") from None
    if small == inside or same_program(small, inside):
        return True
    return False if packer_stamp() in packed.partition("\n")[0] else None


def packs_to(source: Path, packed: Path) -> bool | None:
    """None if they differ but another packer wrote the file, since the difference may then be the packer's."""
    return _packs_to(read_text(source), read_text(packed), packed.name)
