"""`extract`: the process that a model's predictions follow, at one checkpoint or at each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from probekit.analyses.extract.hankel import MAX_STATES
from probekit.analyses.extract.result import ExtractionCheckpointsResult, ExtractionResult
from probekit.analyses.extract.search import search
from probekit.analyses.extract.summary import (
    Setting,
    checkpoints_result,
    family_result,
    spectral_result,
)
from probekit.analyses.extract.words import first_token, words_of_model
from probekit.errors import ProbekitError, require_int
from probekit.evidence.checkpoints import Checkpoints
from probekit.evidence.dataset import require_process
from probekit.evidence.family_fit import fit_family
from probekit.evidence.setup import ready_model
from probekit.models.causality import check_causal
from probekit.models.model import Model
from probekit.plans import Plan, planned
from probekit.processes.families import Family, family_named
from probekit.processes.process import Process
from probekit.progress import progress_bar
from probekit.seeds import Draws, generator

MAX_SYMBOLS = 64
MIN_LENGTH, MAX_LENGTH = 5, 64
MIN_ROWS, MAX_ROWS = 1000, 2_000_000
_DEFAULTS = {"small": (32, 400_000), "large": (12, 4000)}  # the longest length, and max_rows
_WORDS = (100, 1024)  # the fewest and the most words to test on
_LEAST_ROUNDING = 1e-10


@planned
def extract(
    model: Any,
    process: Process | None = None,
    *,
    n_states: int | None = None,
    family: str | None = None,
    length: int | None = None,
    max_rows: int | None = None,
    seed: int = 0,
    device: str | None = None,
    progress: bool = True,
) -> Plan[ExtractionResult]:
    """Find the process that a model's next-token predictions follow, from its logits alone.

    Args:
        model: Any model with logits over at most 64 symbols. Choose a language model's with
            `token_ids` in `load` or `wrap`. It is not changed.
        process: One to set beside the result. It names the symbols and says which may come
            first, and otherwise plays no part in the fit.
        n_states: How many states, up to 64. By default the predictions decide.
        family: A named process, such as `"mess3"`, whose parameters are fitted instead.
        length: The longest word. The process is read off shorter ones and tested on the rest. By
            default the model's own, up to 32; up to 12 past ten million parameters.
        max_rows: About how many predictions to read the process from. By default up to 400,000,
            or 4,000 past ten million parameters.
        seed: Sets which words are used, where there are too many to list.
        device: Where to run the model; CUDA where present.
        progress: Whether to show a bar.
    """
    seed = require_int("seed", seed, 0)
    if n_states is not None:
        n_states = require_int("n_states", n_states, 1, MAX_STATES)
        if family is not None:
            raise ProbekitError("A family has its own number of states. Leave n_states out.")
    members = None if family is None else family_named(family)
    _refuse_group(process)
    model = ready_model(model, process, device)
    model = model if members is None else model.for_process(members.make())
    n_symbols, rounding = _checked_outputs(model)
    length, max_rows = _budget(model, length, max_rows)
    check_causal(
        model, generator(seed, Draws.MODELS_WORDS).integers(n_symbols, size=(4, length)), ()
    )
    setting = Setting(
        model, process, first_token(model, n_symbols, process), length, max_rows, seed
    )
    return Plan(_run, setting, members, n_states, rounding, progress)


def _run(
    setting: Setting,
    family: Family | None,
    n_states: int | None,
    rounding: float,
    progress: bool,
) -> ExtractionResult:
    model, first, max_rows = setting.model, setting.first, setting.max_rows
    rng = generator(setting.seed, Draws.MODELS_WORDS)
    with progress_bar(2, "Extracting", progress) as bar:
        count = int(np.clip(max_rows // (2 * setting.length), *_WORDS))
        words = words_of_model(model, first.chances, setting.length, count, rng)
        bar.update()
        if family is not None:
            fit = fit_family(family, words.tokens, words.weights, words.log_probs)
            return family_result(setting, family, fit, words)
        found = search(model, words, first, n_states, max_rows, rounding, rng)
        return spectral_result(setting, found, is_given=n_states is not None)


@planned
def extract_checkpoints(
    checkpoints: Any,
    process: Process | None = None,
    *,
    length: int | None = None,
    max_rows: int | None = None,
    config: Any = None,
    bos: int | str | None = None,
    token_ids: Sequence[int | str] | None = None,
    causal: bool = True,
    dtype: Any = None,
    seed: int = 0,
    device: str | None = None,
    progress: bool = True,
) -> Plan[ExtractionCheckpointsResult]:
    """Extract the process of every checkpoint, to see its states appear.

    Args:
        checkpoints: A folder of checkpoints, taken in numeric order; a run folder; the result of
            `train`; or a mapping from step to model.
        config: For a folder, as in `load`; so are `bos`, `token_ids`, `causal` and `dtype`.

    The other arguments are those of `extract`.
    """
    series = Checkpoints.opened(
        checkpoints, same_sites=False, config=config, bos=bos, token_ids=token_ids, causal=causal,
        dtype=dtype,
    )  # fmt: skip
    plan = partial(
        extract.plan, process=process, length=length, max_rows=max_rows, seed=seed, device=device,
        progress=False,
    )  # fmt: skip
    return Plan(_run_each, series, plan(series.last), plan, process is not None, progress)


def _run_each(
    series: Checkpoints,
    last: Plan[ExtractionResult],
    plan: Callable[[Any], Plan[ExtractionResult]],
    has_given_process: bool,
    progress: bool,
) -> ExtractionCheckpointsResult:
    label = "Extracting from checkpoints"
    results = series.analysed(last.run, lambda model, _: plan(model).run(), label, progress)
    return checkpoints_result(results, has_given_process)


def _refuse_group(process: Process | None) -> None:
    if process is not None and require_process(process).predicts != "next_token":
        raise ProbekitError(
            f"A model of {process.name} outputs the group's state, not the next token, so its "
            "outputs define no process. Use track or probe."
        )


def _checked_outputs(model: Model) -> tuple[int, float]:
    """Return how many symbols the model predicts, and the precision of its logits."""
    logits = model.run([[0, 0]]).logits
    if logits is None:
        raise ProbekitError(
            f"{model.name} has no logits, and a process is read from next-token predictions. Wrap "
            "it with its output head."
        )
    n_outputs = logits.shape[-1]
    n_inputs = model.n_embeddings if model.symbols is None else len(model.symbols)
    if model.training_objective == "labels" or model.name.startswith("exact tracker"):
        raise ProbekitError(
            f"{model.name} is a model of a group: it outputs the state, not the next token, so its "
            "outputs define no process. Use track or probe."
        )
    if n_inputs not in (None, n_outputs):
        raise ProbekitError(
            f"{model.name} reads {n_inputs:,} tokens but has {n_outputs:,} outputs, so they are "
            "not next-token logits. Pass bos= if one id only starts sequences, or token_ids= to "
            "choose the symbols. For a model of a group, use track or probe."
        )
    if not 2 <= n_outputs <= MAX_SYMBOLS:
        raise ProbekitError(
            f"{model.name} has {n_outputs:,} symbols, and the limit is 2 to {MAX_SYMBOLS}. Choose "
            "some with token_ids=."
        )
    return n_outputs, max(torch.finfo(logits.dtype).eps, _LEAST_ROUNDING)


def _budget(model: Model, length: int | None, max_rows: int | None) -> tuple[int, int]:
    """Return the length and max_rows, with defaults that follow the model's size."""
    longest, rows = _DEFAULTS["large" if model.is_large else "small"]
    if length is None:
        length = min(model.default_length, longest)
        if length < MIN_LENGTH:
            raise ProbekitError(
                f"{model.name} has a length of {length} tokens, and a past, a future and a longer "
                f"word to test on need {MIN_LENGTH}. Pass length= if it can read more."
            )
    length = require_int("length", length, MIN_LENGTH, MAX_LENGTH)
    model.check_length(length)
    rows = rows if max_rows is None else require_int("max_rows", max_rows, MIN_ROWS, MAX_ROWS)
    return length, rows
