"""The named processes of the computational mechanics literature."""

from collections.abc import Iterable, Sequence

import numpy as np

from probekit.errors import require_number
from probekit.processes.hmm import HMM


def mess3(x: float = 0.05, alpha: float = 0.85) -> HMM:
    """Three sticky states, each seen through noise. Its beliefs form a fractal.

    Args:
        x: The probability of moving to each other state.
        alpha: The probability that the token names the state arrived at.
    """
    x, alpha = require_number("x", x, 0, 0.5), require_number("alpha", alpha, 0, 1)
    same = np.eye(3, dtype=bool)
    moves, emits = np.where(same, 1 - 2 * x, x), np.where(same, alpha, (1 - alpha) / 2)
    name = f"Mess3 (x {x:g}, alpha {alpha:g})"
    return HMM(moves * emits.T[:, None, :], name=name, states="ABC")


def rrxor(p1: float = 0.5, p2: float = 0.5) -> HMM:
    """Two random bits, then their XOR. `p1` and `p2` are the chances that each bit is 1."""
    p1, p2 = require_number("p1", p1, 0, 1), require_number("p2", p2, 0, 1)
    edges = [
        ("S", 0, "0", 1 - p1), ("S", 1, "1", p1),
        ("0", 0, "F", 1 - p2), ("0", 1, "T", p2),
        ("1", 0, "T", 1 - p2), ("1", 1, "F", p2),
        ("T", 1, "S", 1.0), ("F", 0, "S", 1.0),
    ]  # fmt: skip
    return _binary("RRXOR", "S01TF", edges, p1=p1, p2=p2)


def z1r(p: float = 0.5) -> HMM:
    """A 0, a 1, then a random bit that is 1 with probability `p`, over and over."""
    p = require_number("p", p, 0, 1)
    edges = [("0", 0, "1", 1.0), ("1", 1, "R", 1.0), ("R", 0, "0", 1 - p), ("R", 1, "0", p)]
    return _binary("Z1R", "01R", edges, p=p)


def even(p: float = 0.5) -> HMM:
    """1s come in runs of even length. `p` is the probability of a 1 where there is a choice."""
    p = require_number("p", p, 0, 1)
    edges = [("A", 0, "A", 1 - p), ("A", 1, "B", p), ("B", 1, "A", 1.0)]
    return _binary("the even process", "AB", edges, p=p)


def golden_mean(p: float = 0.5) -> HMM:
    """No two 0s in a row. `p` is the probability of a 1 where there is a choice."""
    p = require_number("p", p, 0, 1)
    edges = [("A", 1, "A", p), ("A", 0, "B", 1 - p), ("B", 1, "A", 1.0)]
    return _binary("the golden mean process", "AB", edges, p=p)


def simple_nonunifilar(p: float = 0.5, q: float = 0.5) -> HMM:
    """Two states that both emit 1s, so the observer has countably many beliefs.

    A moves to B with probability `p`, unseen. B returns with probability `q`, and emits the only 0.
    """
    p, q = require_number("p", p, 0, 1), require_number("q", q, 0, 1)
    edges = [("A", 1, "A", 1 - p), ("A", 1, "B", p), ("B", 1, "B", 1 - q), ("B", 0, "A", q)]
    return _binary("the simple non-unifilar source", "AB", edges, p=p, q=q)


def _binary(
    name: str, states: Sequence[str], edges: Iterable[tuple[str, int, str, float]], **chances: float
) -> HMM:
    transitions = np.zeros((2, len(states), len(states)))
    for source, token, target, probability in edges:
        transitions[token, states.index(source), states.index(target)] = probability
    if any(chance != 0.5 for chance in chances.values()):
        name += f" ({', '.join(f'{key} {chance:g}' for key, chance in chances.items())})"
    return HMM(transitions, name=name, states=states)
