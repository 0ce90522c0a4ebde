"""Reads a function's arguments and their descriptions from its source, without importing it.

Importing an analysis imports torch, which would make --help take seconds.
"""

import ast
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

_PACKAGE = Path(__file__).parents[1]
_COLLECTIONS = ("list", "tuple", "Sequence", "Collection", "Iterable")
# An entry under "Args:" or "Attributes:", with the lines that continue it.
_ENTRY = re.compile(r"^    (\w+): (.*(?:\n {8}.*)*)", re.MULTILINE)
_SAME_AS = re.compile(r"other arguments[^.]*?`(\w+)`")


@dataclass(frozen=True)
class Declared:
    """One argument of a function, or one field of a dataclass.

    Attributes:
        types: The names of the types that it takes alone, such as "int".
        item_types: Those that it takes in a list.
        default: Its default, or None where that is not a constant.
    """

    name: str
    types: frozenset[str]
    item_types: frozenset[str]
    default: Any
    is_required: bool
    description: str


@cache
def declared(name: str) -> tuple[Declared, ...]:
    """The arguments of what has the dotted `name` within probekit, such as "similarity.cka"."""
    *modules, last = name.split(".")
    file, node = _find(_file_of(_PACKAGE.joinpath(*modules)), last)
    text = ast.get_docstring(node) or ""
    described = {key: " ".join(words.split()) for key, words in _ENTRY.findall(text)}
    if other := _SAME_AS.search(text):
        described = {key.name: key.description for key in declared(other[1])} | described
    found = []
    for key, annotation, default in _arguments(node):
        types, item_types = _types(file, annotation)
        value = None if default is None else _constant(file, default)
        found.append(
            Declared(key, types, item_types, value, default is None, described.get(key, ""))
        )
    return tuple(found)


def summary(name: str) -> str:
    """The first paragraph of the docstring of what has the dotted `name`."""
    *modules, last = name.split(".")
    _, node = _find(_file_of(_PACKAGE.joinpath(*modules)), last)
    return (ast.get_docstring(node) or "").partition("\n\n")[0]


def _arguments(node: ast.FunctionDef | ast.ClassDef) -> list[tuple[str, Any, Any]]:
    """The name, annotation and default of each argument or field. A missing default is None."""
    if isinstance(node, ast.ClassDef):
        fields = [line for line in node.body if isinstance(line, ast.AnnAssign)]
        return [(ast.unparse(field.target), field.annotation, field.value) for field in fields]
    named, keywords = node.args.args, node.args.kwonlyargs
    defaults = [None] * (len(named) - len(node.args.defaults)) + node.args.defaults
    pairs = zip([*named, *keywords], [*defaults, *node.args.kw_defaults], strict=True)
    return [(argument.arg, argument.annotation, default) for argument, default in pairs]


def _types(file: Path, annotation: ast.expr) -> tuple[frozenset[str], frozenset[str]]:
    """The names of the types that an annotation allows alone, and of those in its lists."""
    match annotation:
        case ast.BinOp(left, ast.BitOr(), right):
            (a, a_items), (b, b_items) = _types(file, left), _types(file, right)
            return a | b, a_items | b_items
        case ast.Subscript(ast.Name("Annotated"), ast.Tuple([inner, *_])):
            return _types(file, inner)
        case ast.Subscript(ast.Name("Literal"), choices):
            values = choices.elts if isinstance(choices, ast.Tuple) else [choices]
            return frozenset(type(ast.literal_eval(v)).__name__ for v in values), frozenset()
        case ast.Subscript(ast.Name(outer), inner) if outer in _COLLECTIONS:
            item = inner.elts[0] if isinstance(inner, ast.Tuple) else inner
            return frozenset(), _types(file, item)[0]
        case ast.Name(name):
            home, definition = _find(file, name)
            if isinstance(definition, ast.Assign | ast.AnnAssign) and definition.value:  # an alias
                return _types(home, definition.value)
            return frozenset([name]), frozenset()
    return frozenset(), frozenset()


def _constant(file: Path, value: ast.expr) -> Any:
    if isinstance(value, ast.Name):
        home, definition = _find(file, value.id)
        return _constant(home, definition.value) if isinstance(definition, ast.Assign) else None
    try:
        return ast.literal_eval(value)
    except ValueError:
        return None


def _find(file: Path, name: str) -> tuple[Path, Any]:
    """The file and statement that define `name`, through probekit's own imports, or else None."""
    for node in reversed(_parsed(file).body):  # the last definition is not an overload
        match node:
            case ast.FunctionDef(found) | ast.ClassDef(found) if found == name:
                return file, node
            case ast.Assign([ast.Name(found)]) | ast.AnnAssign(ast.Name(found)) if found == name:
                return file, node
            case ast.ImportFrom(str(module), aliases, level):
                own = [alias.name for alias in aliases if (alias.asname or alias.name) == name]
                if own and (level or module.startswith("probekit.")):
                    base = file.parents[level - 1] if level else _PACKAGE.parent
                    return _find(_file_of(base.joinpath(*module.split("."))), own[0])
    return file, None


def _file_of(module: Path) -> Path:
    """A module's source. A package whose names load on first use lists them in a stub."""
    files = (module / "__init__.pyi", module / "__init__.py", module.with_suffix(".py"))
    return next(file for file in files if file.is_file())


@cache
def _parsed(file: Path) -> ast.Module:
    return ast.parse(file.read_bytes())
