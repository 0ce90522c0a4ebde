"""Turns a declared argument into a command's option, and the option's text back into a value."""

import inspect
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from probekit.cli.declarations import Declared
from probekit.errors import ProbekitError, require_int

Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace what is already there.")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda, cuda:1, ... CUDA where present.")]
Quiet = Annotated[bool, typer.Option("--quiet", help="Show no progress bars.")]
Out = Annotated[Path | None, typer.Option(metavar="DIR", help="The folder for the report.")]

_OTHER_FLAGS = {"n_states": ["--states", "--n-states"], "classes": ["--classes/--quantities"]}
_NOT_SPLIT = ("group", "label_column", "untrained")  # a column's or file's name may hold a comma
_TOKENS = ("token_ids", "symbols")  # a token's spaces are part of it
_FILES = ("config", "labels", "groups", "tokens", "untrained")
_NUMBERS = {"int", "float"}
_LONGEST_RANGE = 10_000


def option(key: Declared, taken: set[str], is_repeated: bool = False) -> inspect.Parameter:
    """The parameter through which typer offers `key`. Its value is None unless the user sets it.

    `taken` has the names of the command's options, which no second flag may repeat.
    """
    flag = _flag(key.name)
    flags, words = _OTHER_FLAGS.get(key.name, [flag]), [key.description.replace("`", "")]
    kind: Any = str
    if "bool" in key.types:
        flags, kind = _OTHER_FLAGS.get(key.name, [f"{flag}/--no-{flag[2:]}"]), bool
    elif key.item_types or is_repeated:
        kind = list[str]
        singular = re.sub(r"s(?=$|_[a-z]$)", "", key.name)  # sites and sites_b
        if singular not in taken and key.name not in (*_TOKENS, *_OTHER_FLAGS):
            flags.append(_flag(singular))
        if key.item_types:
            commas = "" if key.name in _NOT_SPLIT else ", or use commas"
            words.append(f"For several, repeat it{commas}.")
    elif key.types in ({"int"}, {"float"}):
        kind = int if "int" in key.types else float
    if key.default not in (None, ()):
        shown = key.default if isinstance(key.default, tuple) else [key.default]
        words.append(f"[default: {','.join(map(str, shown))}]")
    is_file = key.name in _FILES
    metavar = "FILE" if is_file else "N" if key.types | key.item_types <= _NUMBERS else "TEXT"
    info = typer.Option(
        *flags, metavar=None if kind is bool else metavar, help=" ".join(words), show_default=False
    )
    default = inspect.Parameter.empty if key.is_required else None
    return parameter(key.name, Annotated[kind | None, info], default)


def parameter(name: str, annotation: Any, default: Any = None) -> inspect.Parameter:
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(name, kind, default=default, annotation=annotation)


def value_of(key: Declared, given: Any) -> Any:
    """What typer parsed for `key`, as a task file would hold it."""
    if isinstance(given, str):
        return _single(given, key.types)
    if not isinstance(given, list):
        return given
    items = [item for text in given for item in _items(key, text)]
    is_one = len(items) == 1 and key.types & {*key.item_types, "Any"} and key.name not in _TOKENS
    return items[0] if is_one and key.name != "untrained" else items


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _single(text: str, types: frozenset[str]) -> Any:
    from probekit.runs.task import parse_value

    if "str" not in types:
        return parse_value(text)
    return int(text) if "int" in types and text.isdecimal() else text


def _items(key: Declared, text: str) -> list[Any]:
    """The values in one use of an option: a JSON list, or items between commas."""
    if key.name in _NOT_SPLIT:
        return [text]
    items: Any = None
    with suppress(ValueError, RecursionError):
        items = json.loads(text)
    if isinstance(items, list):
        return list(map(str, items)) if key.item_types == {"str"} else items
    items = text.split(",")
    if key.name in _TOKENS:
        are_ids = "int" in key.item_types and all(item.strip().isdecimal() for item in items)
        return list(map(int, items)) if are_ids else items
    if key.item_types == {"int"}:
        return [number for item in items for number in _whole_numbers(key.name, item)]
    return [_single(item.strip(), key.item_types | key.types) for item in items]


def _whole_numbers(name: str, text: str) -> range:
    match = re.fullmatch(r"\s*(-?\d{1,18})\s*(?:(?:-|\.\.)\s*(\d{1,18})\s*)?", text)
    numbers = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
    if not numbers:
        flag = _OTHER_FLAGS.get(name, [_flag(name)])[0]
        raise ProbekitError(
            f"{flag} takes 8, a range such as 2-8, or a list such as 4,8; got {text!r}."
        )
    require_int(f"The length of the range {text}", len(numbers), 1, _LONGEST_RANGE)
    return numbers
