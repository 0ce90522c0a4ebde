"""[data]: the user's own sequences, which models are then trained and probed on."""

from pathlib import Path
from typing import Any

import numpy as np

from probekit.arrays import Ints
from probekit.data.folds import MIN_GROUPS
from probekit.data.holdout import cut, hold_out
from probekit.data.readers.label_files import LABEL_KEYS, LabelFiles
from probekit.data.readers.sequence_files import read_sequences
from probekit.data.tokens import Sequences
from probekit.errors import ProbekitError, require_int, require_number
from probekit.runs.stage import Options, Run, absolute, keyword_options

PYTHON_TOPICS = "pydoc_data.topics"  # a text that comes with Python
_DEFAULT_HELD_BACK = 0.1


def resolve(options: Options, base: Path) -> Options:
    options = keyword_options(
        read_sequences, options, "data", extra=("chunk", "held_back", *LABEL_KEYS)
    )
    if Path(str(options["path"])).name != PYTHON_TOPICS:
        options["path"] = absolute(options["path"], base)
    options |= {key: absolute(options[key], base) for key in ("labels", "groups") if key in options}
    # With labels, the default depends on whether anything is trained.
    if "held_back" in options or not label_files(dict(options)).has_labels:
        share = options.get("held_back", _DEFAULT_HELD_BACK)
        options["held_back"] = require_number("data.held_back", share, 0, 0.9)
    if "chunk" in options:
        require_int("data.chunk", options["chunk"], 2)
    return options


def label_files(options: Options) -> LabelFiles:
    """Takes their keys out of `options`."""
    return LabelFiles(**{key: options.pop(key) for key in LABEL_KEYS if key in options})


def execute(run: Run, options: Options) -> None:
    is_fitted = bool(run.task.keys() & {"train", "fit_hmm"})
    chunk, files = options.pop("chunk", None), label_files(options)
    share = options.pop("held_back", _DEFAULT_HELD_BACK * is_fitted)
    if "process" in run.task:
        options.setdefault("symbols", run.process.symbols)
        if chunk is not None and not run.process.shift_invariant:
            raise ProbekitError(
                f"{run.process.name} does not start from a stationary distribution, so a chunk "
                "from mid-sequence is not one of its sequences. Leave data.chunk out."
            )
    is_topics = Path(options["path"]).name == PYTHON_TOPICS
    found = _python_topics() if is_topics else read_sequences(**options)
    run.say(f"Read {options['path']}: {found.summary}")
    labelling = files.of_sequences(options["path"], found, options.get("group"))
    chunk_length = chunk or max(map(len, found.tokens))
    tokens, source = cut(found.tokens, chunk_length)
    if share and not 0 < round(share * len(tokens)) < len(tokens):
        raise ProbekitError(
            f"The data has {len(tokens)} sequences, too few to hold back {share:.0%}. Set "
            "data.chunk to cut long ones up, or data.held_back = 0."
        )
    split = hold_out(tokens, share, np.random.default_rng(run.task["seed"]))
    run.notes += split.notes
    run.data = Sequences([tokens[i] for i in split.kept], found.symbols)
    run.held_back = Sequences([tokens[i] for i in split.held], found.symbols) if share else None
    if labelling:
        analysed = split.held if share else split.kept
        run.labelling = _in_step(labelling, chunk_length, source, analysed)
        if "symbols" in options and not run.task.keys() & {"process", "fit_hmm"}:
            run.data = run.data.tokens  # the task has given the model's order of the symbols
            run.held_back = run.held_back and run.held_back.tokens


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


def _python_topics() -> Sequences:
    from pydoc_data.topics import topics

    symbols, tokens = np.unique(list("\n".join(topics.values())), return_inverse=True)
    return Sequences([tokens.astype(np.int64)], tuple(symbols.tolist()))
