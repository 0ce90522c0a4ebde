"""Which files are probekit's, in a folder that has no record of them, as those of format 1."""

import base64
import json
from contextlib import suppress
from pathlib import Path

from probekit.reporting.record import RESULTS_FILE
from probekit.reporting.report import REPORT_FILE
from probekit.reporting.storage import STORED_FILE

TASK_FILE, TASK_HEADER = "task.toml", "# The resolved task of this run, written by probekit.\n"
SWEEP_FILE, SWEEP_HEADER = "sweep.toml", "# The sweep of this folder, written by probekit.\n"
# A report of format 1 is known by its style, and a later one by its generator.
_REPORT_MARKS = (
    b"padding: 1rem 1rem 4rem; max-width: 68rem; color: #1b1b1b",
    b'<meta name="generator" content="probekit">',
)
_STEP = f"step-{'[0-9]' * 8}"
_TRAINING = [
    f"{folder}/{file}"
    for folder in ("checkpoints", "checkpoints-seed-[0-9]*")
    for file in ("resume.state", f"{_STEP}.safetensors", f"{_STEP}.json")
]


def recognised_files(folder: Path) -> list[str]:
    patterns = []
    if _begins_with(folder / TASK_FILE, TASK_HEADER):
        patterns += [TASK_FILE, RESULTS_FILE, "process.npz", *_TRAINING]
    if _begins_with(folder / SWEEP_FILE, SWEEP_HEADER):
        patterns += [SWEEP_FILE, RESULTS_FILE, "table.csv"]
    if sections := _sections(folder / RESULTS_FILE):
        patterns += [RESULTS_FILE, STORED_FILE, *["process.npz"] * ("fit_hmm" in sections)]
    files = [file for pattern in patterns for file in folder.glob(pattern)]
    report = _content(folder / REPORT_FILE)
    if any(mark in report for mark in _REPORT_MARKS):
        files += [folder / REPORT_FILE, folder / RESULTS_FILE]
        for png in folder.glob("figures/*.png"):
            # The report holds a copy of each of its figures, whose names begin with their section.
            is_named_so = not sections or png.name.startswith(tuple(f"{s}-" for s in sections))
            if is_named_so and b"base64," + base64.b64encode(_content(png)) + b'"' in report:
                files += [png, png.with_suffix(".pdf")]
    return [file.relative_to(folder).as_posix() for file in files if file.is_file()]


def _sections(results: Path) -> set[str]:
    with suppress(ValueError, TypeError, KeyError):
        record = json.loads(_content(results))
        if "belief-probekit" in record["versions"]:
            return set(record)
    return set()


def _begins_with(file: Path, header: str) -> bool:
    return _content(file).replace(b"\r\n", b"\n").startswith(header.encode())


def _content(file: Path) -> bytes:
    return file.read_bytes() if file.is_file() and file.stat().st_size < 2**30 else b""
