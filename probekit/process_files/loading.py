"""Processes saved to, and loaded from, JSON, TOML and .npz files."""

from pathlib import Path
from typing import Any

import numpy as np

from probekit.errors import ProbekitError
from probekit.files import PathLike, refuse_to_overwrite, write_file
from probekit.process_files.documents import encode_document
from probekit.process_files.specs import build_process
from probekit.processes.compositions import Mixture, Product
from probekit.processes.generalised import GeneralisedProcess
from probekit.processes.groups import Group
from probekit.processes.hmm import HMM
from probekit.processes.operators import OperatorProcess
from probekit.processes.process import Process


def load_process(path: PathLike) -> Process:
    """Read a process from a .json, .toml or .npz file, written by hand or by `process.save`.

    The least that a file holds is `transitions` [symbol, from, to], or `transition` [from, to] and
    `emission` [state, symbol]. It may add `initial`, `name`, `symbols` and `states`.
    """
    return build_process(Path(path))


def save_process(process: Process, path: PathLike, *, overwrite: bool = False) -> Path:
    """Write a file from which `load_process` gives the same process, to the last bit."""
    refuse_to_overwrite(path, overwrite)
    return write_file(path, encode_document(_describe(process), Path(path)))


def _describe(process: Process) -> dict[str, Any]:
    table = _definition(process)
    if process.estimated:
        table["estimated"] = True
    # Only where it overrides the matrices, so that a file whose start is edited stays truthful.
    implied = process._starts_stationary() if isinstance(process, OperatorProcess) else True
    if process.shift_invariant != implied:
        table["shift_invariant"] = bool(process.shift_invariant)
    if process.restarts:
        table["restarts"] = [_describe(other) for other in process.restarts]
    return {key: value for key, value in table.items() if value is not None}


def _definition(process: Process) -> dict[str, Any]:
    if isinstance(process, Mixture):
        return {
            "kind": "mixture",
            "name": process.name,
            "weights": process.weights,
            "switch_rate": process.switch_rate,
            "components": [_describe(part) for part in process.components],
        }
    if isinstance(process, Product):
        factors = [_describe(part) for part in process.factors]
        return {"kind": "product", "name": process.name, "factors": factors}
    if isinstance(process, Group):
        return {
            "kind": "group",
            "name": process.name,
            "elements": list(process.states),
            "generators": np.array(process.generators),
            "table": process.table,
        }
    shared = {
        "name": process.name,
        "symbols": list(process.symbols),
        "states": list(process.states),
        "initial": process.initial,
    }
    if isinstance(process, GeneralisedProcess):
        own = {"ones": process.ones, "floor": process.floor, "transitions": process.transitions}
        return {"kind": "generalised"} | shared | own
    if isinstance(process, HMM) and process.matrices is not None:
        transition, emission = process.matrices
        return {"kind": "hmm"} | shared | {"transition": transition, "emission": emission}
    if isinstance(process, HMM):
        return {"kind": "hmm"} | shared | {"transitions": process.transitions}
    raise ProbekitError(
        f"There is no file format for a {type(process).__name__}. HMMs, generalised processes, "
        "groups, mixtures and products can be saved."
    )
