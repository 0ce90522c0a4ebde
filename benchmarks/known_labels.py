"""Labels, and sites whose relation to them is known by construction, for calibrating the verdict.

A site is a signal mixed at random with the state of a random recurrent network, plus a little
noise. Its untrained networks are other such networks, without the signal.
"""

from functools import partial

import numpy as np

import probekit as pk

WIDTH, N_SYMBOLS, N_SEQUENCES, LENGTH, DRAWS, NOISE = 64, 4, 200, 20, 4, 0.03


def hidden(tokens, signal, rng):
    """Return a site [n, L, WIDTH] that holds a signal [n, L, k] among distractors."""
    units = WIDTH // 2
    drive, recur = rng.normal(size=(N_SYMBOLS, units)), rng.normal(size=(units, units)) / units**0.5
    state, key, states, keys = np.zeros((len(tokens), units)), 0, [], []
    for column in tokens.T:
        state, key = np.tanh(state @ recur + drive[column]), (key * 131 + column + 1) % 10_007
        states.append(state)
        keys.append(key)
    held = np.concatenate([signal, np.stack(states, axis=1)], axis=-1)
    noise = rng.normal(size=(10_007, WIDTH))[np.stack(keys, axis=1)]  # a function of the prefix
    return held @ rng.normal(size=(held.shape[-1], WIDTH)) + NOISE * noise


def coded(values):
    """Return classes as one-hots, and a quantity at unit scale."""
    if values.dtype.kind != "f":
        return 2 * np.eye(values.max() + 1)[values]
    return np.atleast_3d((values - values.mean()) / values.std())


def position(tokens):
    return np.broadcast_to(np.arange(tokens.shape[1]), tokens.shape)


def count(tokens, symbol=0):
    return (tokens == symbol).cumsum(axis=1)


def parity(tokens):
    return count(tokens) % 2


def twelve_classes(tokens):
    return count(tokens) % 4 + 4 * (count(tokens, 1) % 3)


def flip_flop(tokens, window=LENGTH):
    """Return the latest of the symbols 0 and 1 within a window, or 2 if there is neither."""
    latest = np.maximum.accumulate(np.where(tokens < 2, position(tokens), -LENGTH), axis=1)
    symbol = np.take_along_axis(tokens, latest.clip(min=0), axis=1)
    return np.where(position(tokens) - latest < window, symbol, 2)


def depth(tokens):
    """Return the depth of brackets 0 and 1, where a bracket that closes nothing is ignored."""
    walk = count(tokens) - count(tokens, 1)
    return walk - np.minimum.accumulate(walk, axis=1).clip(max=0)


def window_sum(tokens, window):
    total = np.pad(tokens.cumsum(axis=1), ((0, 0), (window, 0)))
    return total[:, window:] - total[:, :-window]


def flipped(chance, tokens, rng):
    return parity(tokens) ^ (rng.random(tokens.shape) < chance)


def three_walks(tokens):
    return np.stack([depth((tokens + turn) % N_SYMBOLS) for turn in range(3)], axis=-1) * 1.0


def of_tokens(function):
    return lambda tokens, rng: function(tokens)


def _own(truth, kind, expected, function):
    """A case whose site holds the very label."""
    return truth, kind, expected, of_tokens(function), function


# The truth, the kind, its own verdict, the label from tokens and a generator, and what is held.
CASES = [
    _own("whole label", "parity", "held", parity),
    _own("whole label", "twelve classes", "held", twelve_classes),
    _own("whole label", "flip-flop", "held", flip_flop),
    _own("whole label", "a match of the first token", "held", lambda t: 1 * (t == t[:, :1])),
    _own("whole label", "depth, as a quantity", "held", lambda t: depth(t) * 1.0),
    ("whole label", "depth, as classes on a line", "held",
     of_tokens(lambda t: depth(t).clip(max=4)), lambda t: depth(t).clip(max=4) * 1.0),
    *[("noisy label", f"parity, {chance:.0%} flipped", "partial", partial(flipped, chance), parity)
      for chance in (0.1, 0.25, 0.4)],
    ("noisy label", "depth plus noise", "partial",
     lambda t, rng: depth(t) + 2 * rng.normal(size=t.shape), lambda t: depth(t) * 1.0),
    _own("impostor", "label of the position", "position_only", lambda t: position(t) % 3),
    _own("impostor", "quantity of the position", "position_only", lambda t: np.sin(position(t))),
    ("impostor", "the position, for a count", "position_only", of_tokens(lambda t: count(t) * 1.0),
     lambda t: position(t) * 1.0),
    *[_own("impostor", f"label of the last {k} tokens", "recent_tokens",
           lambda t, k=k: window_sum(t, k) % 3) for k in (2, 3, 4)],
    *[("impostor", f"flip-flop from the last {k} tokens", "recent_tokens", of_tokens(flip_flop),
       partial(flip_flop, window=k)) for k in (3, 5)],
    _own("impostor", "the first token", "linear_in_tokens", lambda t: t[:, :1].repeat(LENGTH, 1)),
    _own("impostor", "a count", "linear_in_tokens", lambda t: count(t) * 1.0),
    ("impostor", "two counts, for the depth", "linear_in_tokens",
     of_tokens(lambda t: depth(t) * 1.0), lambda t: (count(t) - count(t, 1)) * 1.0),
    ("part", "one bit of twelve classes", "partial", of_tokens(twelve_classes), parity),
    ("part", "four of twelve classes", "partial", of_tokens(twelve_classes),
     lambda t: count(t) % 4),
    ("part", "two of three coordinates", "partial", of_tokens(three_walks),
     lambda t: three_walks(t)[..., :2]),
    ("part", "parity, at early positions only", "partial", of_tokens(parity),
     lambda t: np.where(position(t) < 14, parity(t), 2)),
    ("negative", "no signal, for classes", "not_learned", of_tokens(parity), None),
    ("negative", "no signal, for a quantity", "not_learned", of_tokens(lambda t: depth(t) * 1.0),
     None),
    ("negative", "random labels", "not_learned", lambda t, rng: rng.integers(3, size=t.shape),
     twelve_classes),
    ("negative", "a random label for each sequence", "not_learned",
     lambda t, rng: np.repeat(rng.integers(2, size=(len(t), 1)), LENGTH, axis=1), twelve_classes),
]  # fmt: skip


def probe_labels(label, holds, seed):
    """Probe a site that holds a function of the tokens, or nothing, for a label."""
    rng = np.random.default_rng(seed)
    tokens = rng.integers(N_SYMBOLS, size=(N_SEQUENCES, LENGTH))
    nothing = np.zeros((*tokens.shape, 0))
    return pk.probe_activations(
        hidden(tokens, nothing if holds is None else coded(holds(tokens)), rng),
        tokens,
        labels=label(tokens, rng),
        untrained=[hidden(tokens, nothing, rng) for _ in range(DRAWS)],
        seed=seed,
        progress=False,
    )
