import itertools

import numpy as np
import pytest


@pytest.fixture(scope="session")
def sum_over_paths():
    """P(tokens, last state) [S], from every path of hidden states."""

    def joint(transitions, initial, tokens):
        paths = np.array(list(itertools.product(range(len(initial)), repeat=len(tokens) + 1)))
        chances = initial[paths[:, 0]]
        for t, token in enumerate(tokens):
            chances = chances * transitions[token, paths[:, t], paths[:, t + 1]]
        return np.bincount(paths[:, -1], chances, len(initial))

    return joint


@pytest.fixture(scope="session")
def random_rows():
    """Rows of probabilities, about a third of them 0."""

    def rows(rng, n_rows, width):
        values = rng.random((n_rows, width)) * (rng.random((n_rows, width)) > 1 / 3)
        values[np.arange(n_rows), rng.integers(width, size=n_rows)] += 0.1
        return values / values.sum(axis=1, keepdims=True)

    return rows
