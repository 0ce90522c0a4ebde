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


def wing(alpha: float = 0.9, x: float = 0.4) -> HMM:
    """Three states and two symbols, so the next token does not fix the belief (arXiv 2609.17376).

    Args:
        alpha: The probability of staying in a state.
        x: The probability of a 0 while staying in the middle state.
    """
    alpha, x = require_number("alpha", alpha, 0, 1), require_number("x", x, 0, 1)
    b = (1 - alpha) / 2
    zero = [[0, b, 0], [0, x * alpha, b / 2], [b, 0, 0]]
    one = [[alpha, 0, b], [b, (1 - x) * alpha, b / 2], [0, b, alpha]]
    return HMM(np.array([zero, one]), name=f"Wing (alpha {alpha:g}, x {x:g})", states="ABC")


def strata(alpha: float = 0.9, t0: float = 0.3, t1: float = 0.7) -> HMM:
    """Three states and two symbols, where every move emits a 1 (arXiv 2609.17376).

    Args:
        alpha: The probability of staying in a state.
        t0: The probability of a 0 while staying in the first state.
        t1: The same for the second. The third never emits a 0.
    """
    alpha = require_number("alpha", alpha, 0, 1)
    t0, t1 = require_number("t0", t0, 0, 1), require_number("t1", t1, 0, 1)
    zero = alpha * np.diag([t0, t1, 0])
    moves = np.where(np.eye(3), alpha, (1 - alpha) / 2)
    name = f"Strata (alpha {alpha:g}, t0 {t0:g}, t1 {t1:g})"
    return HMM([zero, moves - zero], name=name, states="ABC")


def arch(alpha: float = 0.9) -> HMM:
    """Four states and three symbols, so the next token does not fix the belief (arXiv 2609.17376).

    Args:
        alpha: The probability of staying in a state.
    """
    alpha = require_number("alpha", alpha, 0, 1)
    b = (1 - alpha) / 3
    while_staying = [[0.8, 0.2, 0.4, 0.6], [0, 0.4, 0.3, 0.16], [0.2, 0.4, 0.3, 0.24]]
    transitions = np.array([alpha * np.diag(chances) for chances in while_staying])
    transitions[2] += b * (1 - np.eye(4))
    transitions[1:, 1, 3] = 0.4 * b, 0.6 * b  # the one move that may emit a 1 in place of a 2
    return HMM(transitions, name=f"Arch (alpha {alpha:g})", states="ABCD")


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
