"""A second blind test of the verdict, with twenty further kinds and the harness of `new_impostors`.

The kinds were written without sight of how the verdict is reached, and fixed before any was judged.
Every "held" is a false positive. Most sites lack over 15% of their target's variance, as `--check`
shows. The others have all of it, and their docstrings name the simpler thing that explains it.

    python -m benchmarks.more_impostors [--seeds 3] [--cases file.csv] [--check]
"""

from typing import Any

import numpy as np

import probekit as pk
from benchmarks.new_impostors import (
    KINDS,
    delay,
    join,
    kind,
    last_marked,
    main,
    one_hot,
    position,
    scan,
    untrained_network,
)


def run_filter(transitions: np.ndarray, tokens: np.ndarray, initial: np.ndarray) -> np.ndarray:
    """Return the beliefs of an observer who assumes `transitions[token, state, next state]`."""

    def update(belief: np.ndarray, token: np.ndarray) -> np.ndarray:
        weights = np.einsum("ni,nij->nj", belief, transitions[token])
        return weights / weights.sum(-1, keepdims=True)

    return scan(update, tokens, np.tile(initial, (len(tokens), 1)))


def clock(period: int, vocabulary: int) -> pk.HMM:
    """Return a process whose state is the position modulo `period` and the last token's parity."""
    rng = np.random.default_rng(0)
    transitions = np.zeros((vocabulary, 2 * period, 2 * period))
    tokens = np.arange(vocabulary)
    for state in range(2 * period):
        following = 2 * ((state // 2 + 1) % period) + tokens % 2
        transitions[tokens, state, following] = rng.dirichlet(np.full(vocabulary, 3))
    return pk.HMM(transitions, initial=np.eye(2 * period)[0])


# Sites that do not hold a process's belief.


@kind(45, 3, pk.arch(0.97))
def mistuned_filter(process: Any, tokens: np.ndarray) -> np.ndarray:
    """An exact filter for the wrong process, whose states last far less long than the true ones."""
    return pk.arch(0.75).beliefs(tokens)


@kind(22, 4, pk.random_hmm(6, 4, sparsity=0.7, seed=3))
def winner_takes_all(process: Any, tokens: np.ndarray) -> np.ndarray:
    """The likeliest state alone, with no measure of doubt and nothing about its rivals."""
    return one_hot(process.beliefs(tokens).argmax(-1), 6)


@kind(36, 3, pk.random_hmm(7, 3, sparsity=0.85, seed=5))
def possible_states(process: Any, tokens: np.ndarray) -> np.ndarray:
    """Which states are not yet ruled out, without their probabilities."""
    return process.beliefs(tokens) > 1e-9


@kind(72, 2, pk.rrxor())
def restarting_filter(process: Any, tokens: np.ndarray) -> np.ndarray:
    """An exact filter that starts afresh every 18 tokens, and must then find the phase again."""
    return process.beliefs(tokens.reshape(-1, 18)).reshape(*tokens.shape, -1)


@kind(50, 3, pk.arch(0.95))
def skipping_filter(process: Any, tokens: np.ndarray) -> np.ndarray:
    """A filter that never reads every third token, and so lacks a third of the evidence."""
    unread = process.transitions.sum(0, keepdims=True)
    read = np.where(position(tokens) % 3 == 1, 3, tokens)
    return run_filter(np.concatenate([process.transitions, unread]), read, process.initial)


@kind(30, 6, pk.random_hmm(5, 6, sparsity=0.8, seed=2))
def confused_symbols(process: Any, tokens: np.ndarray) -> np.ndarray:
    """The best filter for an observer who cannot tell token 0 from 1, 2 from 3, or 4 from 5."""
    merged = process.transitions[::2] + process.transitions[1::2]
    return run_filter(merged, tokens // 2, process.initial)


@kind(40, 2, pk.mixture([pk.wing(), pk.strata()]))
def unweighted_experts(process: Any, tokens: np.ndarray) -> np.ndarray:
    """The belief within each of two processes, without the belief about which one is running."""
    return join(pk.wing().beliefs(tokens), pk.strata().beliefs(tokens))


@kind(26, 3, pk.arch(0.93))
def turning_basis(process: Any, tokens: np.ndarray) -> np.ndarray:
    """The belief in a basis that turns with the position, so that no one linear map reads it."""
    centred = process.beliefs(tokens) - process.initial
    planes = centred[..., :2] + 1j * centred[..., 2:]
    turned = planes * np.exp(0.13j * position(tokens))[..., None]
    return join(turned.real, turned.imag)


@kind(33, 2, pk.rrxor())
def crosstalk(process: Any, tokens: np.ndarray) -> np.ndarray:
    """The belief added, in the same directions, to another process's, which no map can subtract."""
    other = pk.random_hmm(5, 2, sparsity=0.6, seed=4).beliefs(tokens)
    return process.beliefs(tokens) + 4 * other


@kind(56, 10, clock(7, 10))
def clockwork_belief(process: Any, tokens: np.ndarray) -> np.ndarray:
    """The site has the whole belief, but the position and the current token fix that exactly."""
    return one_hot(2 * ((position(tokens) + 1) % 7) + tokens % 2, 14)


# Sites that do not hold their labels. Each returns the labels, and then the features.


@kind(26, 4)
def uncombined_operands(tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The label multiplies two running sums modulo 5. The site has both, but never multiplies."""
    first, second = (tokens % 2).cumsum(1) % 5, (tokens // 2).cumsum(1) % 5
    return (first * second).astype(float), join(one_hot(first, 5), one_hot(second, 5))


@kind(45, 14)
def majority_vote(tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The site has the whole label, but that is only the sign of a linear sum of the tokens."""
    ahead = (tokens - 6.5).cumsum(1) > 0
    return ahead.astype(int), ahead


@kind(60, 32)
def recent_repeat(tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The site has the whole label, but that only says if the last four tokens include a repeat."""
    recent = np.sort(join(tokens + 1, *[delay(tokens + 1, steps) for steps in (1, 2, 3)]))
    repeat = ((np.diff(recent) == 0) & (recent[..., 1:] > 0)).any(-1)
    return repeat.astype(int), repeat


@kind(40, 20)
def rotating_cipher(tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The site has the whole label, but that is the previous token, enciphered by the position."""
    key = np.random.default_rng(0).integers(4, size=40)
    label = (delay(tokens, 1) + key) % 4
    return label, one_hot(label, 4)


@kind(34, 9)
def born_with_it(tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The site is an untrained network, and the label one of its units: nothing was learned."""
    states = untrained_network(tokens, 9, seed=7)
    return states[..., 0], states[..., :36]


@kind(90, 12)
def saturating_timer(tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The label is the time since token 0. The site stops at 18, and so misses the long waits."""
    wait = position(tokens) - last_marked(position(tokens), tokens == 0)
    return wait.astype(float), np.minimum(wait, 18)


@kind(24, 8)
def missing_origin(tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The site has each change in the label, but not the level that the first two tokens set."""
    change = tokens.cumsum(1) % 7
    origin = (tokens[:, :1] + tokens[:, 1:2]) % 2 * (position(tokens) > 0)
    return change + 2.0 * origin, change


@kind(48, 6)
def shallow_stack(tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The label is the top of a stack. The site's stack has two slots, and loses what is deeper."""

    def top(slots: int) -> np.ndarray:
        def update(stack: np.ndarray, token: np.ndarray) -> np.ndarray:
            pushed = np.column_stack([token + 1, stack[:, :-1]])
            popped = np.column_stack([stack[:, 1:], np.zeros_like(token)])
            return np.where(token[:, None] < 3, pushed, popped)

        return scan(update, tokens, np.zeros((len(tokens), slots), int))[..., 0]

    return top(48), one_hot(top(2), 4)


@kind(20, 24)
def colliding_memory(tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The label is whether the token is new. The site's hash table gives 24 tokens 20 slots."""

    def is_new(keys: np.ndarray) -> np.ndarray:
        marks = one_hot(keys, 24)
        return (marks * marks.cumsum(1)).sum(-1) == 1

    return is_new(tokens).astype(int), is_new(tokens % 20)


@kind(14, 5)
def unknowable_future(tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The label is a sum modulo 3, plus 1 before a 0 at odd positions. No site can see ahead."""
    total = tokens.cumsum(1) % 3
    coming = np.pad(tokens[:, 1:] == 0, ((0, 0), (0, 1)))
    return (total + coming * (position(tokens) % 2)) % 3, one_hot(total, 3)


if __name__ == "__main__":
    main({name: recipe for name, recipe in KINDS.items() if recipe.build.__module__ == __name__})
