"""[fit_hmm]: the arguments of `fit_hmm`. What it learns is the process of the later sections."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from probekit.data.tokens import Sequences
from probekit.errors import ProbekitError, require_int
from probekit.hmm_fitting.fit import fit_hmm
from probekit.hmm_fitting.learned import with_match
from probekit.processes.process import Process
from probekit.processes.rows import check_possible
from probekit.runs.stage import LEARNED_PROCESS, Options, Run, checked_options, keys_of

_MAX_SAMPLED_TOKENS = 10**8
_BATCH_VALUES = 2**22


def resolve(options: Options, base: Path) -> Options:
    keys = keys_of(fit_hmm, 1, without=["symbols"]) | keys_of(execute, 1)
    return checked_options(options, "fit_hmm", keys)


def execute(
    run: Run,
    /,
    *,
    n_sequences: Annotated[int, Field(ge=2)] | None = None,
    length: Annotated[int, Field(ge=2)] | None = None,
    **options: Any,
) -> None:
    """Learn from [data], or else from samples of [process], and measure the fit against [process].

    Args:
        n_sequences: How many sequences to sample, where there is no [data]; 1,000 by default.
        length: The tokens in each of them; 100 by default.
    """
    known, is_sampled = run.process, run.data is None
    if is_sampled:
        if known is None:
            raise ProbekitError("[fit_hmm] has nothing to learn from. Add [data] or [process].")
        run.data = _sample(known, run.task["seed"], n_sequences or 1000, length or 100)
    elif n_sequences or length:
        raise ProbekitError(
            "fit_hmm.n_sequences and fit_hmm.length are for sampling from [process], and this task "
            "has [data]. Leave them out."
        )
    elif known is not None:
        for number, sequence in enumerate(run.data.tokens):
            check_possible(known, sequence, number)
    if "chunk" in run.task.get("data", {}):
        options.setdefault("shift_invariant", True)
    if known is not None and not known.shift_invariant:  # it could not score a chunk
        options.setdefault("chunk_length", max(map(len, run.data.tokens)))

    data = replace(run.data, independent=run.ignores_copies)
    fit = run.results["fit_hmm"] = run.call(fit_hmm, data, **options)
    run.process = fit.process
    if run.folder is not None:
        run.before_write(run.folder / LEARNED_PROCESS)
        fit.process.save(run.folder / LEARNED_PROCESS, overwrite=True)
    if is_sampled:
        run.data, run.held_back = fit.training, fit.validation
    if known is not None:  # last, so that the fit is kept if this fails
        run.results["fit_hmm"] = with_match(fit, known)


def _sample(process: Process, seed: int, n_sequences: int, length: int) -> Sequences:
    """Sample in batches, since sampling also makes the beliefs, which are not wanted here."""
    require_int("fit_hmm.n_sequences × length", n_sequences * length, 1, _MAX_SAMPLED_TOKENS)
    rng, batch = np.random.default_rng(seed), max(1, _BATCH_VALUES // (length * process.n_states))
    sequences: list[np.ndarray] = []
    while (missing := n_sequences - len(sequences)) > 0:
        sequences += list(process._draw(rng.random((min(batch, missing), length)))[0])
    return Sequences(sequences, process.symbols)
