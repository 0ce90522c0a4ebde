"""Which checkpoints a folder holds, and in what order."""

import re
from pathlib import Path

from probekit.errors import ProbekitError
from probekit.files import PathLike

SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin")

# A name's step follows the first of these kinds of word that it has, or is the whole name.
STEP = re.compile(
    r"""(?P<before> .*?(?<![a-z]) (?:step|iter|iteration|tokens)s? [-_=]?
                  | .*?(?<![a-z]) (?:epoch|checkpoint|ckpt) [-_=]?
                  | (?=[\d.]+[kmb]?$) )
        (?P<number> \d+ (?:\.\d+(?=[kmb]))? ) (?P<unit> [kmb]? ) (?P<after> .* )""",
    re.VERBOSE | re.IGNORECASE,
)
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9}
_EPOCH = re.compile(r"epoch[-_=]?(\d+)", re.IGNORECASE)
_METRIC = re.compile(r"\d+(\.\d+)?e-\d+|\d+\.\d+|(?<==)(nan|inf)\b")  # such as a loss
_MORE_OF_THE_NUMBER = re.compile(r"[a-zA-Z]|[.,_]\d")  # as in 1e4, 2,500 and 2_500
# Files that end as weights do, but are not a whole model's.
_OTHER_FILES = re.compile(
    r"^(\.|optim(?!al|um)|schedul|scaler|rng|training_args|history|losses|metrics)|-\d+-of-\d+\."
)


def checkpoint_files(folder: PathLike) -> list[tuple[int, Path]]:
    """Return the checkpoints of the one run in a folder, each with its step, in order.

    Each is a file, or a folder such as the Hugging Face Trainer's `checkpoint-500`. Those without a
    step in their name, such as `best.pt`, are left out.
    """
    folder = Path(folder).expanduser()
    found = _candidates(folder)
    names = {entry: name for entry in found if (name := _step_in(entry))}
    listed = ", ".join(entry.name for entry in list(names or found)[:10])
    if not names:
        raise ProbekitError(
            f"No checkpoint in {folder} has a step in its name, as step-100.pt has, so they have "
            f"no order. Rename them so, or name one of them: {listed}."
        )
    steps = {round(float(n["number"]) * _UNITS[n["unit"].lower()]): e for e, n in names.items()}
    ordered = sorted(steps.items())
    if len(steps) < len(names) or not _is_one_run([names[entry] for _, entry in ordered]):
        raise ProbekitError(
            f"The names in {folder} do not show one order: {listed}. Keep one run in a folder, "
            "with names that differ only in their step, such as step-100.pt, or name one file."
        )
    return ordered


def last_checkpoint(folder: Path) -> tuple[Path, list[str]]:
    """Return a folder's only checkpoint, or else its last, and a note on any without a step."""
    found = _candidates(folder)
    ordered = found if len(found) == 1 else [entry for _, entry in checkpoint_files(folder)]
    left_out = [entry.name for entry in _all_weights(folder) if entry not in ordered]
    note = (
        f"{ordered[-1].name} was read as the last checkpoint. The names of these give them no "
        f"place in the order: {', '.join(left_out[:5])}."
    )
    return ordered[-1], [note] if left_out else []


def _step_in(entry: Path) -> re.Match[str] | None:
    return STEP.fullmatch(entry.stem if entry.is_file() else entry.name)


def _is_one_run(names: list[re.Match[str]]) -> bool:
    """Return whether names differ only in their step, a rising epoch and any metrics after it."""
    rests = {_EPOCH.sub("", f"{name['before']}|{_METRIC.sub('', name['after'])}") for name in names}
    epochs = [int(epoch) for name in names for epoch in _EPOCH.findall(name.string)[:1]]
    is_misread = any(_MORE_OF_THE_NUMBER.match(name["after"]) for name in names)
    return len(rests) == 1 and epochs == sorted(epochs) and not is_misread


def _candidates(folder: Path) -> list[Path]:
    """Return the folder's weight files and step folders, or only those in its checkpoints/."""
    if not folder.is_dir():
        raise ProbekitError(f"{folder} is not a folder. Name a folder of checkpoints.")
    found = _all_weights(folder)
    if own := [entry for entry in found if entry.is_file() or _step_in(entry)]:
        return [entry for entry in own if entry.parent != folder] or own
    if found:
        raise ProbekitError(
            f"{folder} holds no checkpoint of its own. Name one of the folders in it that do: "
            f"{', '.join(str(entry.relative_to(folder)) for entry in found[:10])}."
        )
    raise ProbekitError(
        f"{folder} holds no checkpoint ({', '.join(SUFFIXES)}). Check that it is the right "
        "folder, and that training got far enough to save one."
    )


def _all_weights(folder: Path) -> list[Path]:
    """Return the weight files in a folder and its checkpoints/, and the folders there with some."""
    inner = folder / "checkpoints"
    return [
        entry
        for entry in sorted([*folder.iterdir(), *inner.glob("*")])
        if (_is_weight_file(entry) and not _OTHER_FILES.search(entry.name))
        or (entry != inner and entry.is_dir() and any(map(_is_weight_file, entry.glob("[!.]*"))))
    ]


def _is_weight_file(file: Path) -> bool:
    return file.suffix in SUFFIXES and file.is_file()
