"""[data]: the user's own sequences, which models are then trained and probed on."""

from pathlib import Path

import numpy as np

from probekit.data.holdout import cut, hold_out
from probekit.data.readers.sequence_files import read_sequences
from probekit.data.tokens import Sequences
from probekit.errors import ProbekitError, require_int, require_number
from probekit.runs.stage import Options, Run, absolute, keyword_options

PYTHON_TOPICS = "pydoc_data.topics"  # a text that comes with Python
_DEFAULT_HELD_BACK = 0.1


def resolve(options: Options, base: Path) -> Options:
    options = keyword_options(read_sequences, options, "data", extra=("chunk", "held_back"))
    if Path(str(options["path"])).name != PYTHON_TOPICS:
        options["path"] = absolute(options["path"], base)
    share = options.get("held_back", _DEFAULT_HELD_BACK)
    options["held_back"] = require_number("data.held_back", share, 0, 0.9)
    if "chunk" in options:
        require_int("data.chunk", options["chunk"], 2)
    return options


def execute(run: Run, options: Options) -> None:
    chunk, share = options.pop("chunk", None), options.pop("held_back")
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
    tokens = found.tokens if chunk is None else cut(found.tokens, chunk)[0]
    if share and not 0 < round(share * len(tokens)) < len(tokens):
        raise ProbekitError(
            f"The data has {len(tokens)} sequences, too few to hold back {share:.0%}. Set "
            "data.chunk to cut long ones up, or data.held_back = 0."
        )
    split = hold_out(tokens, share, np.random.default_rng(run.task["seed"]))
    run.notes += split.notes
    run.data = Sequences([tokens[i] for i in split.kept], found.symbols)
    run.held_back = Sequences([tokens[i] for i in split.held], found.symbols) if share else None


def _python_topics() -> Sequences:
    from pydoc_data.topics import topics

    symbols, tokens = np.unique(list("\n".join(topics.values())), return_inverse=True)
    return Sequences([tokens.astype(np.int64)], tuple(symbols.tolist()))
