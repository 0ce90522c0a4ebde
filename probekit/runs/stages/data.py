"""[data]: the user's own sequences, which models are then trained and probed on."""

from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from probekit.arrays import Ints
from probekit.data.folds import MIN_GROUPS
from probekit.data.holdout import cut, hold_out
from probekit.data.readers.label_files import LabelFiles
from probekit.data.readers.sequence_files import read_sequences
from probekit.data.tokens import Sequences
from probekit.errors import ProbekitError
from probekit.runs.inputs import with_paths
from probekit.runs.stage import Options, Run, absolute, checked_options, keys_of, taken_out

PYTHON_TOPICS = "pydoc_data.topics"  # a text that comes with Python
_DEFAULT_HELD_BACK = 0.1


def resolve(options: Options, base: Path) -> Options:
    keys = keys_of(read_sequences) | keys_of(execute, 1) | keys_of(LabelFiles)
    options = checked_options(options, "data", keys)
    # With labels, the default depends on whether anything is trained.
    if not options.keys() & {"labels", "label_column"}:
        options.setdefault("held_back", _DEFAULT_HELD_BACK)
    return with_paths(options, lambda path: path if _is_topics(path) else absolute(path, base))


def execute(
    run: Run,
    /,
    path: str,
    *,
    chunk: Annotated[int, Field(ge=2)] | None = None,
    held_back: Annotated[float, Field(ge=0, le=0.9)] | None = None,
    **reading: Any,
) -> None:
    """Read the sequences with their labels, cut them up, and hold some back.

    Args:
        path: The file of sequences.
        chunk: Longer sequences are cut into pieces of this length.
        held_back: The share that is kept for measuring and probing. By default 0.1, or none where
            there are labels and nothing is trained.
    """
    files = LabelFiles(**taken_out(reading, keys_of(LabelFiles)))
    if held_back is None:
        held_back = _DEFAULT_HELD_BACK if run.task.keys() & {"train", "fit_hmm"} else 0
    if run.process is not None:
        reading.setdefault("symbols", run.process.symbols)
        if chunk is not None and not run.process.shift_invariant:
            raise ProbekitError(
                f"{run.process.name} does not start from a stationary distribution, so a chunk "
                "from mid-sequence is not one of its sequences. Leave data.chunk out."
            )
    run.data = _python_topics() if _is_topics(path) else read_sequences(path, **reading)
    run.say(f"Read {path}: {run.data.summary}")
    run.labelling = files.of_sequences(path, run.data, reading.get("group"), reading.get("format"))
    if chunk or held_back or "train" in run.task or "train" in run.task.get("compare", {}):
        _cut_and_split(run, chunk or max(map(len, run.data.tokens)), held_back)
    if run.labelling and "symbols" in reading and run.process is None and "fit_hmm" not in run.task:
        run.data = run.data.tokens  # the task has given the model's order of the symbols
        run.held_back = run.held_back and run.held_back.tokens


def _cut_and_split(run: Run, chunk: int, share: float) -> None:
    """Replace the run's data by shuffled chunks of it, of which `share` are held back."""
    tokens, source = cut(run.data.tokens, chunk)
    if share and not 0 < round(share * len(tokens)) < len(tokens):
        raise ProbekitError(
            f"The data has {len(tokens)} sequences, too few to hold back {share:.0%}. Set "
            "data.chunk to cut long ones up, or data.held_back = 0."
        )
    split = hold_out(tokens, share, np.random.default_rng(run.task["seed"]), run.ignores_copies)
    run.notes += split.notes
    symbols = run.data.symbols
    run.data = Sequences([tokens[i] for i in split.kept], symbols)
    run.held_back = Sequences([tokens[i] for i in split.held], symbols) if share else None
    if run.labelling:
        run.labelling = _in_step(run.labelling, chunk, source, split.held if share else split.kept)


def _in_step(labelling: Options, chunk: int, source: Ints, chosen: Ints) -> Options:
    """The labels and groups of the `chosen` chunks. `source` has each chunk's sequence."""

    def taken(given: Any) -> Any:
        if isinstance(given, dict):
            return {name: taken(own) for name, own in given.items()}
        if not isinstance(given[0], list | np.ndarray):  # a name for each sequence
            return [given[number] for number in source[chosen]]
        chunks = cut(given, chunk)[0]
        return [chunks[number] for number in chosen]

    found = taken(labelling)
    # The chunks of one sequence have much in common, so they stay together if enough are left.
    if MIN_GROUPS <= len(np.unique(source[chosen])) < len(chosen):
        found.setdefault("groups", source[chosen])
    return found


def _is_topics(path: str) -> bool:
    return Path(path).name == PYTHON_TOPICS


def _python_topics() -> Sequences:
    from pydoc_data.topics import topics

    symbols, tokens = np.unique(list("\n".join(topics.values())), return_inverse=True)
    return Sequences([tokens.astype(np.int64)], tuple(symbols.tolist()))
