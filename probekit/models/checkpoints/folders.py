"""Which checkpoints a folder holds, and in what order."""

import re
from collections import Counter
from pathlib import Path

from probekit.errors import ProbekitError
from probekit.files import PathLike

SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin")
_COMPANIONS = re.compile(r"optim(?!al|um)|schedul|scaler|rng|training_args|history|losses|metrics")
_STEP = re.compile(r"(?:step|iter|iteration|tokens)s?[-_=]?(\d+)")
_EPOCH = re.compile(r"epoch[-_=]?(\d+)")
# A loss in the name.
_METRIC = re.compile(r"\d+(\.\d+)?e-\d+|\d+\.\d+(?![\dkmb]|e\+?\d)|(?<==)(nan|inf)\b")
# Numbers that tell runs apart, and not the moments of one.
_SETTING = re.compile(
    r"(?<![a-z])(?:seed|fold|trial)[-_=]?\d+|\d+(?:layer|head)"
    r"|lr[-_=]?\d+(?:\.\d+|e-\d+)+(?=.*(?:step|iter|epoch))"  # after the step, it may be decaying
)
_VERSION = re.compile(r"-v\d+$")  # Lightning adds it to a name that is taken
_SHARD = re.compile(r"-\d+-of-\d+$")
STEP_FOLDER = re.compile(r"(checkpoint|ckpt|(global_)?step|epoch)[-_=]?\d+")


def checkpoint_files(folder: PathLike) -> list[tuple[int, Path]]:
    """The checkpoints of a run folder or any other, each with the number in its name, in order.

    Each is a file, or a folder such as the Hugging Face Trainer's `checkpoint-500`. Those without a
    number, such as `best.pt`, are left out.
    """
    ordered = _in_order(Path(folder).expanduser())
    if not _is_one_run(list(ordered.values())):
        raise _no_order(list(ordered.values()))
    return list(ordered.items())


def last_checkpoint(folder: Path) -> tuple[Path, list[str]]:
    """The checkpoint with the highest number, and a note if it may not be the last."""
    files = _weight_files(folder)
    ordered = files if len(files) == 1 else list(_in_order(folder).values())
    doubts = []
    if not _is_one_run(ordered):
        names = ", ".join(file.name for file in ordered[:5])
        doubts.append(f"The names may not be steps of one run, so name the file you mean: {names}.")
    if left_out := [file.name for file in _all_weights(folder) if file not in ordered]:
        names = ", ".join(left_out[:5])
        doubts.append(f"The names of these give them no place in the order: {names}.")
    note = " ".join([f"{ordered[-1].name} was read as the last checkpoint.", *doubts])
    return ordered[-1], [note] if doubts else []


def _in_order(folder: Path) -> dict[int, Path]:
    files = _weight_files(folder)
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
    return dict(sorted(numbered.items()))


def _weight_files(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise ProbekitError(f"{folder} is not a folder. Name a folder of checkpoints.")
    found = _all_weights(folder)
    files = [entry for entry in found if entry.is_file() or STEP_FOLDER.fullmatch(entry.name)]
    if files:
        return [file for file in files if file.parent == folder / "checkpoints"] or files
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
    """The weight files in it and in its checkpoints/, and the folders there that hold some."""
    inner = folder / "checkpoints"
    return [
        entry
        for entry in sorted([*folder.iterdir(), *inner.glob("*")])
        # The numbers of a sharded model's files are not steps.
        if (_is_weight_file(entry) and not _SHARD.search(entry.stem))
        or (entry != inner and entry.is_dir() and any(map(_is_weight_file, entry.glob("*"))))
    ]


def _is_weight_file(file: Path) -> bool:
    is_other = file.name.startswith(".") or _COMPANIONS.match(file.name)
    return file.suffix in SUFFIXES and file.is_file() and not is_other


def _numbers(files: list[Path]) -> dict[Path, int]:
    """Each file's step: the number named so, or else the one number that varies among them."""
    stems = {file: _plain_stem(file) for file in files}
    bare = {file: _VERSION.sub("", stem) for file, stem in stems.items()}
    numbered = [file for file, stem in stems.items() if re.search(r"\d", stem)]
    if len({bare[f] for f in numbered}) > 1 or any("epoch" in bare[f] for f in numbered):
        stems = bare  # otherwise, as in model-v1 and model-v2, the version is the only order
    steps = {file: _STEP.search(stem) for file, stem in stems.items()}
    if named := {file: int(match[1]) for file, match in steps.items() if match}:
        return named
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
        raise _no_order(files)
    return dict(zip(series, varying[0], strict=True))


def _is_one_run(files: list[Path]) -> bool:
    """In this order, no setting changes, the epochs never go back, and no two runs take turns."""
    if len({tuple(_SETTING.findall(file.stem.lower())) for file in files} - {()}) > 1:
        return False
    stems = list(map(_plain_stem, files))
    # step_2_500 may be step 2500, or step 2 with a score.
    short = (re.search(r"steps?[-_=]?\d{1,3}((?:_\d{3})*)$", stem) for stem in stems)
    if len({match[1] for match in short if match}) > 1:
        return False
    epochs = [int(match[1]) for stem in stems if (match := _EPOCH.search(stem))]
    usual = [stem for stem in stems if not re.search("best|last|latest|final", stem)]
    words = Counter(tuple(filter(str.isalpha, re.split(r"[\W_]", stem))) for stem in usual)
    return epochs == sorted(epochs) and sum(count > 1 for count in words.values()) < 2


def _no_order(files: list[Path]) -> ProbekitError:
    return ProbekitError(
        f"The names in {files[0].parent} do not show one order: "
        f"{', '.join(file.name for file in files[:6])}. Keep one run in a folder, with names "
        "such as step-100.pt, or name one file."
    )


def _plain_stem(file: Path) -> str:
    return _spelled_out(_METRIC.sub("", file.stem.lower()))


def _spelled_out(stem: str) -> str:
    """With 1.5k as 1500, 2m as 2000000, 1e5 as 100000, and 2,500 as 2500."""
    units = {"k": 1e3, "m": 1e6, "b": 1e9}
    pattern = r"(\d+(?:\.\d+)?)([kmb])(?![a-z])"
    stem = re.sub(r"(?<=\d),(?=\d{3}(?!\d))", "", stem)
    power = r"(?<![\d.])\d(\.\d+)?e\+?\d\d?(?![\da-z])"
    stem = re.sub(power, lambda match: f"{float(match[0]):.0f}", stem)
    return re.sub(pattern, lambda match: str(round(float(match[1]) * units[match[2]])), stem)
