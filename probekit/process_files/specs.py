"""Processes described as plain data: a task's [process] section, a file, or --process."""

import inspect
import itertools
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from probekit.data.process_documents import SUFFIXES, TABLE_SUFFIXES, read_document
from probekit.errors import ProbekitError, unknown
from probekit.formats import about_file
from probekit.processes import named
from probekit.processes.compositions import mixture, product
from probekit.processes.generalised import GeneralisedProcess, bloch_walk
from probekit.processes.groups import group
from probekit.processes.hmm import HMM
from probekit.processes.process import Process
from probekit.processes.random import belief_net_process, random_hmm

Spec = str | os.PathLike[str] | Mapping[str, Any]

MAX_DEPTH = 16
MAX_PARTS = 1000


def _group(
    name: Any = None, table: Any = None, generators: Any = None, elements: Any = None
) -> Process:
    if name is None and table is None:
        raise ProbekitError("A process of kind 'group' needs a name such as 'S3', or a table.")
    if not (elements is None or isinstance(elements, list | tuple)):
        raise ProbekitError(f"elements must be a list of names, got {elements!r:.80}.")
    given = name if table is None else table
    return group(given, generators=generators, name=name, elements=elements)


_MAKERS: dict[str, Callable[..., Process]] = {
    "mess3": named.mess3,
    "wing": named.wing,
    "strata": named.strata,
    "arch": named.arch,
    "rrxor": named.rrxor,
    "z1r": named.z1r,
    "even": named.even,
    "golden_mean": named.golden_mean,
    "simple_nonunifilar": named.simple_nonunifilar,
    "bloch_walk": bloch_walk,
    "random_hmm": random_hmm,
    "belief_net_process": belief_net_process,
    "group": _group,
    "mixture": mixture,
    "product": product,
    "hmm": HMM,
    "generalised": GeneralisedProcess,
}
KINDS = (*_MAKERS, "file")

# A fit sets these, and restarts, on any kind of process.
_FLAGS = ("estimated", "extracted", "shift_invariant")
_LISTS_OF_SPECS = ("components", "factors", "restarts")
_GROUP_NAME = re.compile(r"[A-Za-z]\d+([x×][A-Za-z]\d+)*")
_REQUIRED = inspect.Parameter.empty


def build_process(spec: Spec, *, base: Path = Path()) -> Process:
    """Build the process that a table, or a string such as "mess3:x=0.15", describes.

    Paths are relative to `base`.
    """
    return _build(_resolve(spec, base, depth=0), itertools.count(1), depth=0)


def resolved_spec(spec: Spec, *, base: Path = Path()) -> dict[str, Any]:
    """Return `spec` as a table, with its defaults filled in and its paths absolute."""
    return _resolve(spec, base, depth=0)


def _resolve(spec: Any, base: Path, depth: int) -> dict[str, Any]:
    if depth > MAX_DEPTH:
        raise ProbekitError(
            f"Processes are nested past the limit of {MAX_DEPTH} deep. Does a file name itself?"
        )
    given = {key: value for key, value in _as_table(spec).items() if value is not None}
    kind = given["kind"] = _kind(given)
    defaults = _defaults(given)
    both_forms = ("transitions", "transition", "emission") if kind == "hmm" else ()
    for key, value in given.items():
        if key in both_forms and key not in defaults:
            raise ProbekitError(
                "Give either transitions [symbol, from, to], or transition [from, to] and "
                "emission [state, symbol]. Mind the s."
            )
        if key not in (*defaults, *_FLAGS, "restarts", "kind"):
            raise unknown(f"{kind} key", key, dict.fromkeys([*both_forms, *defaults, "kind"]))
        _check_type(key, value)
    table = {"kind": kind} | defaults | given
    if missing := [key for key, value in table.items() if value is _REQUIRED]:
        hint = ", or transition and emission" if both_forms and "transitions" in missing else ""
        raise ProbekitError(f"A process of kind {kind!r} needs {' and '.join(missing)}{hint}.")
    for key in table.keys() & _LISTS_OF_SPECS:
        table[key] = [_resolve(part, base, depth + 1) for part in table[key]]
    if kind == "file":
        path = os.path.expanduser(table["path"])  # noqa: PTH111 (Path's raises for an unknown user)
        table["path"] = os.path.normpath(base.absolute() / path)
    return {key: value for key, value in table.items() if value is not None}


def _build(table: dict[str, Any], built: Iterator[int], depth: int) -> Process:
    if next(built) > MAX_PARTS:
        raise ProbekitError(f"A process may have at most {MAX_PARTS:,} parts. Use fewer.")
    options = {key: value for key, value in table.items() if key != "kind"}
    for key in options.keys() & _LISTS_OF_SPECS:
        options[key] = tuple(_build(part, built, depth + 1) for part in options[key])
    recorded = {key: options.pop(key) for key in (*_FLAGS, "restarts") if key in options}
    if table["kind"] == "file":
        process = _build_file(Path(table["path"]), built, depth + 1)
    else:
        process = _maker(table)(**options)
    for key, value in recorded.items():
        setattr(process, key, value)
    return process


def _build_file(path: Path, built: Iterator[int], depth: int) -> Process:
    try:
        document = read_document(path)
        if "kind" not in document or _kind(document) in ("hmm", "generalised"):
            document.setdefault("name", path.stem)
        return _build(_resolve(document, path.parent, depth), built, depth)
    except ProbekitError as error:
        raise about_file(path, error) from error


def _maker(table: Mapping[str, Any]) -> Callable[..., Process]:
    if table["kind"] == "hmm" and table.keys() & {"transition", "emission"}:
        return HMM.from_matrices
    return _MAKERS[table["kind"]]


def _defaults(table: Mapping[str, Any]) -> dict[str, Any]:
    if table["kind"] == "file":
        return {"path": _REQUIRED}
    return {key: p.default for key, p in inspect.signature(_maker(table)).parameters.items()}


def _kind(table: Mapping[str, Any]) -> str:
    """Return the kind of process that the table names, or else the one that its keys imply."""
    if "kind" not in table:
        implied = {"path": "file", "components": "mixture", "factors": "product", "table": "group"}
        kind = next((kind for key, kind in implied.items() if key in table), "hmm")
        if kind == "hmm" and not any(re.search("trans|emis", str(key), re.I) for key in table):
            raise ProbekitError(
                f"This process has no kind and no matrices. Give a kind ({', '.join(KINDS)}), or "
                "transitions, or transition and emission."
            )
        return kind
    kind = str(table["kind"]).strip().lower().replace("-", "_").replace("ized", "ised")
    if kind not in KINDS:
        raise unknown("process", table["kind"], KINDS)
    return kind


def _check_type(key: str, value: Any) -> None:
    """Check the type of a key that no process's constructor checks."""
    is_list = isinstance(value, list | tuple)
    if key in _LISTS_OF_SPECS and not (is_list and len(value) <= MAX_PARTS):
        expected = f"a list of at most {MAX_PARTS:,} processes"
    elif key in _FLAGS and not isinstance(value, bool):
        expected = "true or false"
    elif key in ("name", "path") and (not isinstance(value, str | Path) or "\0" in str(value)):
        expected = "a string"
    else:
        return
    raise ProbekitError(f"{key} must be {expected}, got {value!r:.80}.")


def _as_table(spec: Any) -> Mapping[str, Any]:
    if isinstance(spec, Mapping):
        return spec
    if not isinstance(spec, str | os.PathLike):
        raise ProbekitError(
            f"A process is a name such as 'mess3', or a table with a kind. Got {spec!r:.80}."
        )
    text = os.fspath(spec)
    kind, _, listed = (part.strip() for part in text.partition(":"))
    has_suffix = text.lower().endswith(SUFFIXES + TABLE_SUFFIXES)
    # A path may hold a colon and an equals sign too, as C:\runs\seed=0\process.npz does.
    has_folder = re.search(r"[/\\]", kind + listed[:1])
    if not isinstance(spec, str) or has_folder or (has_suffix and "=" not in listed):
        return {"kind": "file", "path": text}
    is_group = _GROUP_NAME.fullmatch(kind)
    table: dict[str, Any] = {"kind": "group", "name": kind} if is_group else {"kind": kind}
    for option in re.split(r",(?=[^,=\[\]]*=)", listed.rstrip(",")) if listed else []:
        key, equals, value = (part.strip() for part in option.partition("="))
        if not equals or key in table:
            raise ProbekitError(
                f"Could not read {option!r} in {text!r}. Give each option once, as in "
                "mess3:x=0.15,alpha=0.6."
            )
        table[key] = _value(value)
    return table


def _value(text: str) -> Any:
    readers: tuple[Callable[[str], Any], ...] = (json.loads, float)
    for read in readers:
        try:
            return read(text)
        except (ValueError, RecursionError):
            continue
    return text
