"""Which checkpoints a folder holds, and in what order."""

import re
from pathlib import Path

from probekit.errors import ProbekitError
from probekit.files import PathLike

SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin")
_COMPANIONS = re.compile(r"optim|schedul|scaler|rng|training_args|history|losses|metrics")
_STEP = re.compile(r"(?:step|iter|iteration|tokens)s?[-_=]?(\d+)")
_METRIC = re.compile(r"\d+\.\d+(?![\dkmb]|e\+?\d)")  # a loss in the name
_VERSION = re.compile(r"-v\d+$")  # Lightning adds it to a name that is taken
_SHARD = re.compile(r"-\d+-of-\d+$")
_STEP_FOLDER = re.compile(r"(checkpoint|ckpt|(global_)?step|epoch)[-_=]?\d+")


def checkpoint_files(folder: PathLike) -> list[tuple[int, Path]]:
    """The checkpoints of a run folder or any other, each with the number in its name, in order.

    Each is a file, or a folder such as the Hugging Face Trainer's `checkpoint-500`. Those without a
    number, such as `best.pt`, are left out.
    """
    files = _weight_files(Path(folder).expanduser())
    numbered: dict[int, Path] = {}
    for file, number in _numbers(files).items():
        if numbered.setdefault(number, file) != file:
            raise ProbekitError(
                f"{numbered[number].name} and {file.name} in {folder} are both number {number}. "
                "Keep one run in a folder, or name one file."
            )
    if not numbered:
        raise ProbekitError(
            f"No checkpoint in {folder} has a step in its name, so they have no order. Name one "
            f"of them: {', '.join(file.name for file in files[:10])}."
        )
    return sorted(numbered.items())


def last_checkpoint(folder: Path) -> tuple[Path, list[str]]:
    """The checkpoint with the highest number, and a note if some have no place in the order."""
    files = _weight_files(folder)
    ordered = files if len(files) == 1 else [file for _, file in checkpoint_files(folder)]
    if left_out := [file.name for file in files if file not in ordered]:
        return ordered[-1], [
            f"{ordered[-1].name} was read as the last checkpoint. The names of these give them no "
            f"place in the order: {', '.join(left_out[:5])}."
        ]
    return ordered[-1], []


def _weight_files(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise ProbekitError(f"{folder} is not a folder. Name a folder of checkpoints.")
    inner = folder / "checkpoints"
    entries = sorted((inner if inner.is_dir() else folder).iterdir())
    files = list(filter(_is_weight_file, entries))
    folders = [
        entry
        for entry in entries
        if _STEP_FOLDER.fullmatch(entry.name)
        and entry.is_dir()
        and any(map(_is_weight_file, entry.iterdir()))
    ]
    # The numbers of a sharded model's files are not steps.
    files = [file for file in files if not _SHARD.search(file.stem)] + folders
    if not files:
        raise ProbekitError(
            f"{folder} holds no checkpoint ({', '.join(SUFFIXES)}). Check that it is the right "
            "folder, and that training got far enough to save one."
        )
    return files


def _is_weight_file(file: Path) -> bool:
    is_other = file.name.startswith(".") or _COMPANIONS.match(file.name)
    return file.suffix in SUFFIXES and file.is_file() and not is_other


def _numbers(files: list[Path]) -> dict[Path, int]:
    """Each file's step: the number named so, or else the one number that varies among them."""
    stems = {file: _spelled_out(_METRIC.sub("", file.stem.lower())) for file in files}
    bare = {file: _VERSION.sub("", stem) for file, stem in stems.items()}
    numbered = [file for file, stem in stems.items() if re.search(r"\d", stem)]
    if len({bare[f] for f in numbered}) > 1 or any("epoch" in bare[f] for f in numbered):
        stems = bare  # otherwise, as in model-v1 and model-v2, the version is the only order
    steps = {file: _STEP.search(stem) for file, stem in stems.items()}
    if any(steps.values()):
        return {file: int(match[1]) for file, match in steps.items() if match}
    # Split into text and numbers, and keep the commonest pattern: "mess3_best" is not step 3.
    patterns: dict[tuple[str, ...], dict[Path, list[int]]] = {}
    for file, stem in stems.items():
        parts = re.split(r"(\d+)", stem)
        if len(parts) > 1:
            patterns.setdefault(tuple(parts[::2]), {})[file] = list(map(int, parts[1::2]))
    if not patterns:
        return {}
    series = max(patterns.values(), key=len)
    columns = list(zip(*series.values(), strict=True))
    varying = [column for column in columns if len(set(column)) > 1] or columns[-1:]
    rivals = sum(len(other) > 1 or len(other) == len(series) for other in patterns.values())
    if len(varying) > 1 or rivals > 1:
        raise ProbekitError(
            f"The names in {files[0].parent} do not show one order: "
            f"{', '.join(file.name for file in files[:6])}. Keep one run in a folder, with names "
            "such as step-100.pt, or name one file."
        )
    return dict(zip(series, varying[0], strict=True))


def _spelled_out(stem: str) -> str:
    """With 1.5k as 1500, 2m as 2000000 and 1e5 as 100000."""
    units = {"k": 1e3, "m": 1e6, "b": 1e9}
    pattern = r"(\d+(?:\.\d+)?)([kmb])(?![a-z])"
    stem = re.sub(r"(?<![\d.])\d(\.\d+)?e\+?\d\d?\b", lambda m: f"{float(m[0]):.0f}", stem)
    return re.sub(pattern, lambda match: str(round(float(match[1]) * units[match[2]])), stem)
