"""python-minifier, told what it may not touch and which arguments it may rename."""

import ast
import builtins
import re
from collections import defaultdict
from unittest import mock

import python_minifier
from python_minifier.f_string import OuterFString

Function = ast.FunctionDef | ast.AsyncFunctionDef
START_F_STRING = OuterFString.__init__
# Decorators that never read the source or the annotations of what they wrap. Triton and torch.library do.
PLAIN_DECORATORS = re.compile(
    r"(\w+\.)*(property|staticmethod|classmethod|contextmanager|cache|lru_cache|cached_property"
    r"|no_grad|enable_grad|inference_mode|compile|disable)(\(.*\))?"
)


def _is_plain(function: Function) -> bool:
    return all(PLAIN_DECORATORS.fullmatch(ast.unparse(decorator)) for decorator in function.decorator_list)


def _arguments(function: Function) -> list[ast.arg]:
    return [node for node in ast.walk(function.args) if isinstance(node, ast.arg)]


def _drop_annotations(function: Function) -> None:
    function.returns = None
    for argument in _arguments(function):
        argument.annotation = None


def _names_in(function: Function) -> set[str]:
    """To rename an argument the minifier copies it, and to Triton a copy of a constexpr is no longer one."""
    names = {node.id for node in ast.walk(function) if isinstance(node, ast.Name)}
    return names | {function.name} | {argument.arg for argument in _arguments(function)}


def _spelling(node: ast.AST) -> str:
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


class Callers:
    """The keywords that each function of a module can be called with."""

    def __init__(self, tree: ast.Module) -> None:
        nodes = list(ast.walk(tree))
        calls = [node for node in nodes if isinstance(node, ast.Call)]
        self.direct: dict[str, set[str | None]] = defaultdict(set)  # None stands for `**mapping`.
        for call in calls:
            self.direct[_spelling(call.func)] |= {keyword.arg for keyword in call.keywords}
        callees = {call.func for call in calls}
        self.texts = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
        self.passed_around = {_spelling(node) for node in nodes if node not in callees} | self.texts
        self.any = self.texts.union(*self.direct.values())

    def may_name(self, function: str, argument: str) -> bool:
        keywords = self.direct.get(function)
        traceable = keywords is not None and None not in keywords and function not in self.passed_around
        return argument in (self.direct[function] if traceable and not function.startswith("__") else self.any)


def _public_functions(tree: ast.Module) -> set[ast.AST]:
    lists = [
        node.value for node in tree.body if isinstance(node, ast.Assign) and _spelling(node.targets[0]) == "__all__"
    ]
    names = {node.value for value in lists for node in ast.walk(value) if isinstance(node, ast.Constant)}
    return {node for top in tree.body if getattr(top, "name", None) in names for node in ast.walk(top)}


def _make_positional(function: Function, callers: Callers) -> None:
    """The minifier renames an argument in place only if it is positional-only."""
    signature = function.args
    while signature.args and not callers.may_name(function.name, signature.args[0].arg):
        signature.posonlyargs.append(signature.args.pop(0))


def _portable_f_string(self: OuterFString, node: ast.JoinedStr, pep701: bool) -> None:
    """From Python 3.12 on, the minifier nests equal quotes, which 3.10 cannot read. It has no option against that."""
    START_F_STRING(self, node, pep701=False)


@mock.patch.object(OuterFString, "__init__", _portable_f_string)
def minify(source: str) -> str:
    tree = ast.parse(source)
    functions = [node for node in ast.walk(tree) if isinstance(node, Function)]
    kept = sorted({name for function in functions if not _is_plain(function) for name in _names_in(function)})
    for function in filter(_is_plain, functions):
        _drop_annotations(function)
    callers, public = Callers(tree), _public_functions(tree)
    for function in filter(_is_plain, functions):
        if function not in public:
            _make_positional(function, callers)
    return python_minifier.minify(
        ast.unparse(tree),
        remove_annotations=False,  # A dataclass's annotations are its fields.
        remove_literal_statements=True,
        hoist_literals=False,  # Repeats compress better than they shorten, and kernels may not read plain globals.
        rename_globals=True,  # All but those in `__all__`.
        preserve_locals=kept,
        preserve_globals=[*kept, *dir(builtins)],  # A field's type may be read as text: `float` must stay so.
    )
