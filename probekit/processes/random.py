"""Seeded random HMMs, for studies with many states."""

import numpy as np
from scipy.special import softmax

from probekit.arrays import Floats
from probekit.errors import require_int, require_number
from probekit.processes.hmm import HMM
from probekit.processes.operators import check_size


def random_hmm(n_states: int, n_symbols: int, *, sparsity: float = 0.8, seed: int = 0) -> HMM:
    """A random HMM in which every state reaches every other and every symbol occurs.

    Each state's edges are drawn at random, and their probabilities uniformly from the simplex.

    Args:
        n_states: How many states.
        n_symbols: How many symbols.
        sparsity: The share of `transitions` that is 0. It is lower where it must be: each state
            keeps two edges, and each symbol one. Dense HMMs forget within a few tokens.
        seed: The same seed gives the same process.
    """
    n_states, n_symbols = require_int("n_states", n_states), require_int("n_symbols", n_symbols)
    sparsity, seed = require_number("sparsity", sparsity, 0, 1), require_int("seed", seed, 0)
    check_size(n_symbols, n_states)
    rng = np.random.default_rng(seed)

    # A cycle through all the states makes the stationary start unique.
    needed = np.zeros((n_states, n_symbols, n_states), dtype=bool)  # [from, symbol, to]
    cycle = rng.permutation(n_states)
    needed[cycle, rng.integers(n_symbols, size=n_states), np.roll(cycle, -1)] = True
    unused = rng.permutation(np.flatnonzero(~needed.any(axis=(0, 2))))
    needed[np.resize(cycle, len(unused)), unused, rng.integers(n_states, size=len(unused))] = True

    n_edges = max(2, round((1 - sparsity) * n_symbols * n_states))
    transitions = np.zeros((n_states, n_symbols * n_states))
    for row, forced in zip(transitions, needed.reshape(n_states, -1), strict=True):
        edges = np.argsort(rng.random(len(row)) - forced)[: max(n_edges, forced.sum())]
        row[edges] = rng.dirichlet(np.ones(len(edges)))
    return HMM(
        transitions.reshape(needed.shape).swapaxes(0, 1),
        name=f"random HMM ({n_states} states, {n_symbols} symbols, sparsity {sparsity:g}, "
        f"seed {seed})",
    )


def belief_net_process(n_symbols: int = 128, *, n_states: int = 64, seed: int = 0) -> HMM:
    """A draw of the Belief Net paper's synthetic process (arXiv 2511.10571).

    It starts anywhere, follows a cycle nine steps in ten, and each state favours a few symbols.

    Args:
        n_symbols: The paper has 128 and 32.
        n_states: How many states.
        seed: The same seed gives the same process.
    """
    n_states = require_int("n_states", n_states, 2)
    n_symbols, seed = require_int("n_symbols", n_symbols, 2), require_int("seed", seed, 0)
    check_size(n_symbols, n_states)
    rng = np.random.default_rng(seed)
    cycle = np.roll(np.eye(n_states), 1, axis=1)
    return HMM.from_matrices(
        0.9 * cycle + 0.1 * _peaked_rows(rng, n_states, n_states, temperature=0.1),
        _peaked_rows(rng, n_states, n_symbols, temperature=0.01),
        np.full(n_states, 1 / n_states),
        name=f"the Belief Net process ({n_states} states, {n_symbols} symbols, seed {seed})",
    )


def _peaked_rows(rng: np.random.Generator, n_rows: int, width: int, temperature: float) -> Floats:
    rows = np.zeros((n_rows, width))
    for row in rows:
        size = rng.integers(max(2, width // 16), width, endpoint=True)
        row[rng.choice(width, size, replace=False)] = softmax(rng.random(size) / temperature)
    return rows
