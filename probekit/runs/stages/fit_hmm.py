"""[fit_hmm]: the arguments of `fit_hmm`. What it learns is the process of the later sections.

It learns from [data], or else from `n_sequences` samples of [process], each of `length` tokens.
A [process] is the known answer, which the fit is measured against.
"""

from pathlib import Path

import numpy as np

from probekit.arrays import Ints
from probekit.data.tokens import Sequences
from probekit.errors import ProbekitError, require_int
from probekit.hmm_fitting.fit import fit_hmm
from probekit.hmm_fitting.learned import with_match
from probekit.processes.process import Process
from probekit.processes.rows import check_possible
from probekit.reporting.result import Result
from probekit.runs.stage import LEARNED_PROCESS, Options, Run, keyword_options

_SAMPLE = {"n_sequences": 1000, "length": 100}
_MAX_SAMPLED_TOKENS = 10**8
_BATCH_VALUES = 2**22


def resolve(options: Options, base: Path) -> Options:
    for key in options.keys() & _SAMPLE:
        require_int(f"fit_hmm.{key}", options[key], 2)
    extra = (*_SAMPLE, "validation")
    return keyword_options(fit_hmm, options, "fit_hmm", skip=1, without=["symbols"], extra=extra)


def execute(run: Run, options: Options) -> Result:
    known = run.process if "process" in run.task else None
    size = {key: options.pop(key) for key in options.keys() & _SAMPLE}
    if run.data is not None and size:
        raise ProbekitError(
            f"fit_hmm.{min(size)} is for sampling from [process], and this task has [data]. "
            "Leave it out."
        )
    is_sampled = run.data is None
    if is_sampled and known is not None:
        run.data = Sequences(_sample(known, run.task["seed"], **(_SAMPLE | size)), known.symbols)
    elif is_sampled:
        raise ProbekitError("[fit_hmm] has nothing to learn from. Add [data] or [process].")
    elif known is not None:
        for number, sequence in enumerate(run.data.tokens):
            check_possible(known, sequence, number)
    if "chunk" in run.task.get("data", {}):
        options.setdefault("shift_invariant", True)
    if known is not None and not known.shift_invariant:  # it could not score a chunk
        options.setdefault("chunk_length", max(map(len, run.data.tokens)))

    fit = run.call(fit_hmm, run.data, **options)
    fit.process.save(run.folder / LEARNED_PROCESS, overwrite=True)
    run.process = fit.process
    if is_sampled:
        run.data, run.held_back = fit.training, fit.validation
    return fit if known is None else with_match(fit, known)


def _sample(process: Process, seed: int, n_sequences: int, length: int) -> list[Ints]:
    """In batches, since sampling also makes the beliefs, which are not wanted here."""
    require_int("fit_hmm.n_sequences × length", n_sequences * length, 1, _MAX_SAMPLED_TOKENS)
    rng, batch = np.random.default_rng(seed), max(1, _BATCH_VALUES // (length * process.n_states))
    sequences: list[Ints] = []
    while (missing := n_sequences - len(sequences)) > 0:
        sequences += list(process._draw(rng.random((min(batch, missing), length)))[0])
    return sequences
