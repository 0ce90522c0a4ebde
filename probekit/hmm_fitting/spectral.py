"""The spectral method of Hsu, Kakade and Zhang: no iterations, and so no local optima."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from probekit.arrays import Floats, Ints
from probekit.errors import ProbekitError
from probekit.hmm_fitting.validation import Holdout
from probekit.processes.generalised import GeneralisedProcess

MAX_SPECTRAL_SYMBOLS = 2048
_FLOORS = np.logspace(-6, 0, 7)  # as shares of the uniform probability
_SAMPLE_VALUES = 2**22


@dataclass(frozen=True, eq=False)
class SpectralFit:
    process: GeneralisedProcess
    singular_values: Floats  # of P21
    negative_share: float  # of validation predictions, those with an entry below 0


def observable_operators(
    triples: Ints, weights: Floats, n_symbols: int, n_states: int
) -> tuple[Floats, Floats, Floats, Floats]:
    """Solve for the operators of Hsu, Kakade and Zhang, from runs of three symbols [3, n].

    Returns each B_x transposed [V, S, S], the start b1, the normaliser b∞, and the singular values
    of the table of symbol pairs, P21.
    """
    x1, x2, x3 = triples
    square = (n_symbols, n_symbols)
    p1 = np.bincount(x1, weights, n_symbols)
    p21 = sparse.coo_array((weights, (x2, x1)), square).toarray()
    left, sizes, right = np.linalg.svd(p21)
    rank = int((sizes > 1e-10 * sizes[0]).sum())
    if rank < n_states:
        raise ProbekitError(
            f"The data's table of symbol pairs has rank {rank}, so the spectral method cannot find "
            f"{n_states} states. Use at most {rank}, or another method."
        )
    u = left[:, :n_states]
    inverse = right[:n_states].T / sizes[:n_states]  # pinv(U'P21)
    p3x1 = sparse.csr_array((weights, (x2 * n_symbols + x3, x1)), (n_symbols**2, n_symbols))
    operators = np.stack(
        [(u.T @ (p3x1[x * n_symbols : (x + 1) * n_symbols] @ inverse)).T for x in range(n_symbols)]
    )
    return operators, u.T @ p1, inverse.T @ p1, sizes


def fit_spectral(data: Holdout, n_states: int, name: str) -> SpectralFit:
    n_symbols, triples = len(data.symbols), data.training.windows(3)
    if triples.size == 0:
        raise ProbekitError(
            "The spectral method needs sequences of at least three tokens. Use another method."
        )
    weights = np.full(triples.shape[1], 1 / triples.shape[1])
    operators, initial, ones, sizes = observable_operators(triples, weights, n_symbols, n_states)

    def floored_at(floor: float) -> GeneralisedProcess:
        return GeneralisedProcess(
            operators, initial, ones=ones, floor=floor, name=name, symbols=data.symbols
        )

    # Beliefs do not depend on the floor, so one pass scores every candidate.
    floors, losses = _FLOORS / n_symbols, np.zeros(len(_FLOORS))
    process, batch_tokens = floored_at(floors[0]), _SAMPLE_VALUES // n_symbols
    sample = data.training.draw(data.training.holding(batch_tokens), np.random.default_rng(0))
    for _, tokens in sample.rectangles(batch_tokens):
        raw = _predictions(process, tokens)
        for index, floor in enumerate(floors):
            chances = np.maximum(raw, floor)
            came = np.take_along_axis(chances, tokens[:, 1:, None], axis=2)[..., 0]
            losses[index] -= np.log(came / chances.sum(axis=2)).sum()
    process = floored_at(floors[losses.argmin()])

    n_negative = sum(
        int((_predictions(process, tokens) < -1e-12).any(axis=2).sum())
        for _, tokens in data.validation.rectangles(batch_tokens)
    )
    return SpectralFit(process, sizes, n_negative / data.validation.n_scored)


def check_spectral(n_states: int, n_symbols: int) -> None:
    if n_states > n_symbols:
        raise ProbekitError(
            f"The spectral method cannot find more states ({n_states}) than there are symbols "
            f"({n_symbols}). Use at most {n_symbols} states, or another method."
        )
    if n_symbols > MAX_SPECTRAL_SYMBOLS:
        raise ProbekitError(
            f"{n_symbols:,} symbols are past the spectral method's limit of "
            f"{MAX_SPECTRAL_SYMBOLS:,}. Merge the rare ones, or use another method."
        )


def _predictions(process: GeneralisedProcess, tokens: Ints) -> Floats:
    return process.unfloored_next_token_from(process.beliefs(tokens)[:, :-1])
