"""`fit_hmm`: checks the request, runs the restarts, chooses among them, and says how it went."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from threadpoolctl import ThreadpoolController

from probekit.arrays import Floats
from probekit.errors import ProbekitError, require_choice, require_int, require_number
from probekit.hmm_fitting.forward_backward import mean_loss, surprisals
from probekit.hmm_fitting.learned import HMMFit
from probekit.hmm_fitting.restart import Recipe, Restart
from probekit.hmm_fitting.spectral import check_spectral, fit_spectral
from probekit.hmm_fitting.states import readable_order, reordered, state_table, visit_shares
from probekit.hmm_fitting.validation import (
    Holdout,
    baseline_surprisals,
    process_surprisals,
    split_data,
)
from probekit.processes.hmm import HMM
from probekit.processes.operators import check_size
from probekit.processes.process import Process
from probekit.progress import progress_bar

METHODS = {
    "belief_net": "Belief Net",
    "baum_welch": "Baum-Welch",
    "spectral": "the spectral method",
}
MAX_STATES = 1024
_PAPER_STEPS = {"belief_net": 2000, "baum_welch": 20, "spectral": 1}
_WARM_UP = 1000  # steps of Belief Net; splitting gains more than further steps would
_FEW_TOKENS_A_PARAMETER = 10
_NEGLIGIBLE = 0.002  # of what the best size gains over symbol frequencies
_IDLE = 0.01  # of an even share of the tokens
_THREADS_PAY_FROM = 16  # states; below that, a fit is mostly Python


@dataclass(frozen=True, eq=False)
class _Candidate:
    """The best fit with one number of states."""

    process: Process
    held_out: Floats  # the surprisal of each validation sequence
    training_loss: float
    restart_losses: tuple[float, ...]
    warnings: list[str]
    details: dict[str, Any]  # the fields of HMMFit that depend on the method


def fit_hmm(
    sequences: Any,
    n_states: int | Sequence[int],
    *,
    method: str = "belief_net",
    symbols: int | str | Sequence[str] | None = None,
    validation: Any = 0.1,
    chunk_length: int | None = None,
    shift_invariant: bool | None = None,
    restarts: int = 4,
    split_states: bool = True,
    split_rounds: int = 40,
    steps: int | None = None,
    patience: int = 6,
    batch_size: int = 10,
    learning_rate: float = 0.1,
    dropout: float = 0.0,
    seed: int = 0,
    progress: bool = True,
) -> HMMFit:
    """Learn an HMM from sequences. The result's `.process` is a process like any other.

    Args:
        sequences: One text, an integer array, a list of sequences of any lengths, or what
            `read_sequences` returns. A string is read as characters, so give a sequence of words
            as a list inside a list.
        n_states: How many states. Given a range or a list, it chooses the fewest whose validation
            loss is not clearly worse than the best.
        method: `"belief_net"`, `"baum_welch"` or `"spectral"`. The spectral method has no restarts
            or steps, and learns a generalised process with at most as many states as symbols.
        symbols: The alphabet: its size, or its names in the order of the tokens. By default the
            names that occur, sorted, or the integers from 0 to the largest.
        validation: The share to hold out, or sequences to validate on. Copies of a sequence are
            held out together.
        chunk_length: Longer sequences are cut into pieces of this length. By default, twenty or
            more sequences of up to 1,024 tokens stay whole, and other data is cut at up to 256.
        shift_invariant: Whether the sequences are stretches of something longer, so that a start
            is like any other position. By default, whether most of the data had to be cut.
        restarts: How many random starts. Probing uses the others to test its verdict.
        split_states: Whether to escape local optima by reusing idle states to split overworked
            ones, and then finish with Baum-Welch. False gives the paper's plain recipe.
        split_rounds: How many splits to try.
        steps: The most steps of the method itself. By default 20 of Baum-Welch, and 2,000 of
            Belief Net, or 1,000 where splitting follows.
        patience: Stop after this many checks without progress; 0 never stops early. There is a
            check every 50 steps of Belief Net, and every iteration of Baum-Welch.
        batch_size: Sequences in a step of Belief Net.
        learning_rate: Belief Net's rate for AdamW.
        dropout: Each step of Belief Net drops logits at a rate drawn between 0 and this.
        seed: Sets the validation split and the restarts.
        progress: Whether to show a bar.
    """
    require_choice("method", method, METHODS)
    if not (isinstance(split_states, bool) and isinstance(shift_invariant, bool | None)):
        raise ProbekitError("split_states and shift_invariant must be True or False.")
    if steps is None:
        steps = _WARM_UP if split_states and method == "belief_net" else _PAPER_STEPS[method]
    recipe = Recipe(
        method=method,
        steps=require_int("steps", steps, 1, 10**7),
        batch_size=require_int("batch_size", batch_size),
        learning_rate=require_number("learning_rate", learning_rate, 1e-6, 10),
        dropout=require_number("dropout", dropout, 0, 0.9),
        patience=require_int("patience", patience, 0),
        split_rounds=require_int("split_rounds", split_rounds) if split_states else 0,
    )
    restarts, seed = require_int("restarts", restarts, 1, 100), require_int("seed", seed, 0)
    sizes = _sizes(n_states)
    data = split_data(sequences, symbols, validation, chunk_length, seed)
    if shift_invariant is not None:
        data = replace(data, mid_stream=shift_invariant)
    _check_support(sizes[-1], data, method)

    settings: dict[str, Any] = {"method": method}
    if method == "spectral":
        candidates = [_spectral_candidate(data, size) for size in sizes]
    else:
        unused = () if method == "belief_net" else ("batch_size", "learning_rate", "dropout")
        settings = {k: v for k, v in vars(recipe).items() if k not in unused}
        settings["restarts"] = restarts
        runs = [[Restart(data, n, recipe, [seed, n, k]) for k in range(restarts)] for n in sizes]
        _run_all([run for group in runs for run in group], progress)
        candidates = [_best_restart(group, data) for group in runs]
    settings |= {"n_states": sizes, "chunk_length": data.chunk_length}
    settings |= {"shift_invariant": data.mid_stream, "seed": seed}
    return _result(candidates, data, settings)


def _sizes(n_states: Any) -> list[int]:
    is_several = isinstance(n_states, range | list | tuple) or np.ndim(n_states) == 1
    sizes = n_states if is_several else [n_states]
    if len(sizes) == 0:
        raise ProbekitError("n_states is empty. Give a number, or a range such as range(2, 9).")
    return sorted({require_int("n_states", size, 1, MAX_STATES) for size in sizes})


def _n_parameters(n_states: int, n_symbols: int) -> int:
    return n_states * (n_states - 1) + n_states * (n_symbols - 1) + n_states - 1


def _check_support(n_states: int, data: Holdout, method: str) -> None:
    n_symbols, n_tokens = len(data.symbols), data.training.n_tokens
    if method == "spectral":
        check_spectral(n_states, n_symbols)
    if _n_parameters(n_states, n_symbols) > n_tokens:
        most = sum(_n_parameters(size, n_symbols) <= n_tokens for size in range(1, n_states))
        raise ProbekitError(
            f"{n_states} states are more than the data can support: with {n_symbols:,} symbols "
            f"they have {_n_parameters(n_states, n_symbols):,} parameters, and there are "
            f"{n_tokens:,} training tokens. Use more data, or "
            + (f"at most {most} states." if most else "fewer symbols.")
        )
    check_size(n_symbols, n_states)


def _run_all(runs: list[Restart], show_progress: bool) -> None:
    """Run the restarts. Small products gain little from BLAS's threads, so each takes one."""
    blas = ThreadpoolController().select(user_api="blas")
    n_threads = min((library["num_threads"] for library in blas.info()), default=1)
    if len(runs[-1].hmm.initial) < _THREADS_PAY_FROM:
        n_threads = 1
    lock, stopping = threading.Lock(), threading.Event()

    def advance(share: float) -> None:
        if stopping.is_set():
            raise CancelledError
        with lock:
            bar.update(min(share, bar.total - bar.n))

    with (
        progress_bar(len(runs), "Fitting HMMs", show_progress) as bar,
        blas.limit(limits=1),
        ThreadPoolExecutor(n_threads) as pool,
    ):
        bar.bar_format = "{l_bar}{bar}| {n:.1f}/{total} [{elapsed}<{remaining}]"
        try:
            list(pool.map(lambda run: run.run(advance), runs))
        finally:
            stopping.set()  # on Ctrl-C, the others leave at their next check


def _best_restart(runs: list[Restart], data: Holdout) -> _Candidate:
    scored = [(surprisals(run.hmm, data.validation), run) for run in runs]
    scored.sort(key=lambda pair: pair[0].sum())
    (held_out, best), learned = scored[0], []
    for _, run in scored:
        shares = visit_shares(run.hmm, data.training)
        order = readable_order(run.hmm.transition, shares)
        hmm = reordered(run.hmm, order)
        process = HMM.from_matrices(
            hmm.transition, hmm.emission, hmm.initial,
            name=f"a learned HMM ({len(order)} states)", symbols=data.symbols,
        )  # fmt: skip
        process.estimated, process.shift_invariant = True, data.mid_stream
        learned.append((process, hmm, shares[order]))
    process, hmm, shares = learned[0]
    process.restarts = tuple(other for other, _, _ in learned[1:])

    warnings = []
    if n_idle := int((shares < _IDLE / len(shares)).sum()):
        warnings.append(
            f"{n_idle} of the {len(shares)} states are hardly ever visited, so their rows and "
            "beliefs mean little. Fewer states may do as well."
        )
    if best.cut_short and not best.recipe.split_rounds:
        warnings.append(
            f"The loss was still falling after {best.recipe.steps:,} steps. Raise steps."
        )
    details = {"curve": pd.DataFrame(best.curve), "states": state_table(hmm, shares, data.symbols)}
    losses = tuple(data.loss(held) for held, _ in scored)
    return _Candidate(process, held_out, mean_loss(hmm, data.training), losses, warnings, details)


def _spectral_candidate(data: Holdout, n_states: int) -> _Candidate:
    fit = fit_spectral(data, n_states, f"a learned spectral model ({n_states} states)")
    process = fit.process
    process.estimated, process.shift_invariant = True, data.mid_stream
    held_out = process_surprisals(process, data.validation)
    training_loss = process_surprisals(process, data.training).sum() / data.training.n_scored
    warnings = []
    if fit.negative_share:
        warnings.append(
            f"{100 * fit.negative_share:.3g}% of the held-out predictions had a negative entry. "
            f"Entries were raised to {process.floor:.2g} and renormalised."
        )
    details = {"curve": pd.DataFrame(), "states": pd.DataFrame()}
    details |= {"singular_values": fit.singular_values, "negative_share": fit.negative_share}
    return _Candidate(process, held_out, training_loss, (data.loss(held_out),), warnings, details)


def _result(candidates: list[_Candidate], data: Holdout, settings: dict[str, Any]) -> HMMFit:
    lowest = min((candidate.held_out for candidate in candidates), key=np.sum)
    counting = baseline_surprisals(data)
    margin = _NEGLIGIBLE * max(data.loss(counting["unigram"] - lowest), 0)
    chosen = next(c for c in candidates if not data.is_clearly_worse(c.held_out, lowest, margin))
    rows = [
        {
            "n_states": candidate.process.n_states,
            "training_loss": candidate.training_loss,
            "validation_loss": candidate.restart_losses[0],
            "worst_restart": candidate.restart_losses[-1],
            "above_best": data.loss(candidate.held_out - lowest),
            "standard_error": data.standard_error(candidate.held_out - lowest),
            "chosen": candidate is chosen,
        }
        for candidate in candidates
    ]
    table = pd.DataFrame(rows).set_index("n_states")
    baselines = {name: data.loss(held_out) for name, held_out in counting.items()}
    return HMMFit(
        summary=_summary(chosen, data, baselines, settings),
        table=table,
        warnings=(*_doubts(chosen, data, counting, settings["n_states"]), *chosen.warnings),
        settings=settings,
        process=chosen.process,
        loss=chosen.restart_losses[0],
        baselines=baselines,
        restart_losses=chosen.restart_losses,
        _data=data,
        **chosen.details,
    )


def _summary(
    chosen: _Candidate, data: Holdout, baselines: dict[str, float], settings: dict[str, Any]
) -> str:
    losses, size = chosen.restart_losses, chosen.process.n_states
    how = METHODS[settings["method"]] + " and state splitting" * bool(settings.get("split_rounds"))
    pieces = "sequences" if data.chunk_length is None else f"chunks of up to {data.chunk_length}"
    summary = (
        f"Learned {size} state{'s' * (size > 1)} by {how}, from {data.training.n_tokens:,} tokens "
        f"of {len(data.symbols):,} symbols in {len(data.training):,} {pieces}. The validation "
        f"loss is {losses[0]:.4f} nats a token, against {baselines['bigram']:.4f} from counting "
        f"pairs of symbols and {baselines['unigram']:.4f} from counting single ones."
    )
    if len(losses) > 1:
        summary += f" The worst of {len(losses)} restarts is {losses[-1] - losses[0]:.2g} higher."
    if len(settings["n_states"]) > 1:
        summary += f" Of the sizes tried, {size} is the smallest not clearly worse than the best."
    return summary


def _doubts(
    chosen: _Candidate, data: Holdout, counting: dict[str, Floats], sizes: list[int]
) -> list[str]:
    doubts, size = list(data.warnings), chosen.process.n_states
    if not data.is_clearly_worse(counting["unigram"], chosen.held_out):
        doubts.append(
            "The fit predicts no better than single-symbol frequencies, so its states say nothing "
            "about the data. Do not probe for them; try more data, more states or another method."
        )
    elif data.is_clearly_worse(chosen.held_out, counting["bigram"]):
        doubts.append(
            "The fit predicts worse than the previous symbol alone does, so its beliefs miss "
            "structure in the data. Try more states or another method."
        )
    if len(sizes) > 1 and size == sizes[-1]:
        doubts.append(f"The largest size tried, {size}, was chosen. More states may do better.")
    plenty = data.training.n_tokens / _n_parameters(size, len(data.symbols))
    if plenty < _FEW_TOKENS_A_PARAMETER:
        doubts.append(
            f"There are only {plenty:.1f} training tokens for each parameter, so the matrices are "
            "loosely determined. Use more data or fewer states."
        )
    unseen = np.setdiff1d(data.validation.windows(1), data.training.windows(1))
    if len(unseen):
        listed = ", ".join(repr(data.symbols[z][:20]) for z in unseen[:5])
        doubts.append(
            f"Some validation symbols never occur in training ({listed}"
            f"{', ...' * (len(unseen) > 5)}). They were given a small probability."
        )
    return doubts
