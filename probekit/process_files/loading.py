"""Processes loaded from JSON, TOML and .npz files."""

from pathlib import Path

from probekit.files import PathLike
from probekit.process_files.specs import build_process
from probekit.processes.process import Process


def load_process(path: PathLike) -> Process:
    """Read a process from a .json, .toml or .npz file, written by hand or by `process.save`.

    The least that a file holds is `transitions` [symbol, from, to], or `transition` [from, to] and
    `emission` [state, symbol]. It may add `initial`, `name`, `symbols` and `states`.
    """
    return build_process(Path(path))
