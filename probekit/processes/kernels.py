"""The sequential loops of filtering and sampling, compiled.

operators [V, S, S] take one belief to the next, up to scale; first [V, S] is the unscaled belief
after the first token; ones [S] sums a belief (it is all ones for an HMM).
"""

import math

import numpy as np

from probekit.arrays import Floats, Ints
from probekit.compiling import compiled

_NO_EXPONENT = -(2**60)
_LANES = 64  # sequences that `draw_side_by_side` advances together


@compiled(inline="always")
def _advance(belief: Floats, operator: Floats, out: Floats) -> None:
    out[:] = 0.0
    for i in range(len(belief)):
        if belief[i] != 0.0:
            for j in range(len(out)):
                out[j] += belief[i] * operator[i, j]


@compiled(inline="always")
def _normalise(belief: Floats, ones: Floats) -> float:
    total = 0.0
    for j in range(len(belief)):
        total += belief[j] * ones[j]
    if total != 0.0:
        for j in range(len(belief)):
            belief[j] /= total
    return total


@compiled(nogil=True)
def filter_rest(
    tokens: Ints, opening: Floats, operators: Floats, ones: Floats
) -> tuple[Floats, Floats]:
    """Filter the tokens after the first, from the unscaled first belief `opening` [n, S].

    Returns the beliefs [n, L, S] and each token's probability [n, L].
    """
    n, length = tokens.shape
    beliefs, chances = np.empty((n, length, len(ones))), np.empty((n, length))
    for s in range(n):
        beliefs[s, 0] = opening[s]
        chances[s, 0] = _normalise(beliefs[s, 0], ones)
        for t in range(1, length):
            _advance(beliefs[s, t - 1], operators[tokens[s, t]], beliefs[s, t])
            chances[s, t] = _normalise(beliefs[s, t], ones)
    return beliefs, chances


@compiled(nogil=True)
def step_each(beliefs: Floats, tokens: Ints, operators: Floats) -> Floats:
    """Multiply each belief [n, S] by its own token's operator, without scaling the result."""
    out = np.empty_like(beliefs)
    for s in range(len(beliefs)):
        _advance(beliefs[s], operators[tokens[s]], out[s])
    return out


@compiled(nogil=True)
def fading_sequences(beliefs: Floats, threshold: float) -> Ints:
    """Find the sequences whose belief nearly underflows before their last token.

    That is where a coordinate is below `threshold` but is not 0.
    """
    n, length, size = beliefs.shape
    fading = np.zeros(n, np.bool_)
    for s in range(n):
        for t in range(length - 1):
            for j in range(size):
                fading[s] |= 0.0 < abs(beliefs[s, t, j]) < threshold
    return np.flatnonzero(fading)


@compiled(inline="always")
def _wide_dot(digits: Floats, exponents: Ints, weights: Floats) -> tuple[float, int]:
    """Return the sum of digits × 2^exponents × weights, as a digit and an exponent."""
    top = _NO_EXPONENT
    for i in range(len(digits)):
        if weights[i] != 0.0 and digits[i] != 0.0:
            top = max(top, exponents[i])
    total = 0.0
    for i in range(len(digits)):
        if weights[i] != 0.0 and digits[i] != 0.0 and exponents[i] - top > -1100:
            total += math.ldexp(digits[i] * weights[i], exponents[i] - top)
    digit, exponent = math.frexp(total)
    return digit, (top + exponent if digit != 0.0 else 0)


@compiled(nogil=True)
def filter_wide(
    tokens: Ints, opening: Floats, operators: Floats, ones: Floats
) -> tuple[Floats, Floats]:
    """Filter one sequence with an exponent for each state, so that none can underflow.

    Returns the beliefs [L, S] and each token's log probability [L].

    Each coordinate carries its own exponent. Unlike logarithms, that keeps signs and every digit.
    """
    size = len(ones)
    beliefs, log_probs = np.zeros((len(tokens), size)), np.full(len(tokens), -np.inf)
    digits, exponents = np.empty(size), np.empty(size, np.int64)
    for j in range(size):
        digits[j], exponents[j] = math.frexp(opening[j])
    for t in range(len(tokens)):
        if t > 0:
            old_digits, old_exponents = digits.copy(), exponents.copy()
            for j in range(size):
                column = operators[tokens[t], :, j]
                digits[j], exponents[j] = _wide_dot(old_digits, old_exponents, column)
        total, power = _wide_dot(digits, exponents, ones)
        if not total > 0.0:
            break
        log_probs[t] = math.log(total) + power * math.log(2.0)
        for j in range(size):
            digits[j] /= total
            exponents[j] -= power
            beliefs[t, j] = math.ldexp(digits[j], max(exponents[j], -1100))
    return beliefs, log_probs


@compiled(inline="always")
def _pick(chances: Floats, uniform: float) -> int:
    total = 0.0
    for z in range(len(chances)):
        total += max(chances[z], 0.0)
    left, last = uniform * total, 0
    for z in range(len(chances)):
        if chances[z] > 0.0:
            last = z
            left -= chances[z]
            if left < 0.0:
                break
    return last


@compiled(nogil=True)
def draw(
    uniform: Floats, first: Floats, operators: Floats, emission: Floats, ones: Floats
) -> tuple[Ints, Floats]:
    """Draw tokens [n, L] with their beliefs [n, L, S].

    `emission` [S, V] takes a belief to the distribution of its next token.
    """
    n, length = uniform.shape
    tokens, beliefs = np.empty((n, length), np.int64), np.empty((n, length, len(ones)))
    first_token, chances = (first * ones).sum(axis=1), np.empty(len(first))
    for s in range(n):
        tokens[s, 0] = _pick(first_token, uniform[s, 0])
        beliefs[s, 0] = first[tokens[s, 0]]
        _normalise(beliefs[s, 0], ones)
        for t in range(1, length):
            _advance(beliefs[s, t - 1], emission, chances)
            tokens[s, t] = _pick(chances, uniform[s, t])
            _advance(beliefs[s, t - 1], operators[tokens[s, t]], beliefs[s, t])
            _normalise(beliefs[s, t], ones)
    return tokens, beliefs


@compiled(nogil=True, error_model="numpy")
def draw_side_by_side(
    uniform: Floats, first: Floats, operators: Floats, emission: Floats, ones: Floats
) -> tuple[Ints, Floats]:
    """Give the same result as `draw`, to the last bit, for many sequences of a small process.

    Every inner loop runs over sequences (w), so it has no branch to mispredict and is vectorised.
    """
    (n, length), (size, n_symbols) = uniform.shape, emission.shape
    tokens, beliefs = np.empty((n, length), np.int64), np.empty((n, length, size))
    first_token = (first * ones).sum(axis=1)
    by_token = np.ascontiguousarray(operators.transpose(1, 2, 0))  # [S, S, V]
    for start in range(0, n, _LANES):
        width = min(_LANES, n - start)
        before, after = np.empty((size, width)), np.empty((size, width))
        chances, total, left = np.empty((n_symbols, width)), np.empty(width), np.empty(width)
        token = np.empty(width, np.uint64)
        numbers = uniform[start : start + width]
        drawn, found = tokens[start : start + width], beliefs[start : start + width]
        for w in range(width):
            drawn[w, 0] = _pick(first_token, numbers[w, 0])
            for j in range(size):
                found[w, 0, j] = first[drawn[w, 0], j]
            _normalise(found[w, 0], ones)
            for j in range(size):
                before[j, w] = found[w, 0, j]
        for t in range(1, length):
            chances[:], total[:], after[:] = 0.0, 0.0, 0.0
            for z in range(n_symbols):
                for i in range(size):
                    weight = emission[i, z]
                    for w in range(width):
                        chances[z, w] += before[i, w] * weight
                for w in range(width):
                    total[w] += max(chances[z, w], 0.0)
            for w in range(width):
                left[w], total[w], token[w] = numbers[w, t] * total[w], 0.0, 0
            for z in range(n_symbols):  # as in `_pick`
                for w in range(width):
                    reached = (chances[z, w] > 0.0) & (left[w] >= 0.0)
                    token[w] = np.uint64(z) if reached else token[w]
                    left[w] -= max(chances[z, w], 0.0)
            for j in range(size):
                for i in range(size):
                    for w in range(width):
                        after[j, w] += before[i, w] * by_token[i, j, token[w]]
                weight = ones[j]
                for w in range(width):
                    total[w] += after[j, w] * weight
            for j in range(size):
                for w in range(width):
                    before[j, w] = after[j, w] / (total[w] if total[w] != 0.0 else 1.0)
            for w in range(width):
                drawn[w, t] = token[w]
                for j in range(size):
                    found[w, t, j] = before[j, w]
    return tokens, beliefs


@compiled(nogil=True)
def unused_uniform(
    uniform: Floats, tokens: Ints, beliefs: Floats, first_token: Floats, emission: Floats
) -> Floats:
    """Return where each number fell within its token's share of [0, 1). That is uniform again."""
    unused, chances = np.empty_like(uniform), np.empty(len(first_token))
    for s in range(len(uniform)):
        for t in range(uniform.shape[1]):
            total = below = 0.0
            for z in range(len(chances)):
                chances[z] = 0.0 if t else first_token[z]
                for i in range(len(emission) if t else 0):
                    chances[z] += beliefs[s, t - 1, i] * emission[i, z]
                total += max(chances[z], 0.0)
                below += max(chances[z], 0.0) * (z < tokens[s, t])
            unused[s, t] = max(uniform[s, t] * total - below, 0.0) / chances[tokens[s, t]]
    return unused


@compiled(nogil=True)
def outer_rows(left: Floats, right: Floats) -> Floats:
    """Take the Kronecker product of [n, L, a] and [n, L, b] at each position: [n, L, a × b]."""
    (n, length, a), b = left.shape, right.shape[2]
    joint = np.empty((n, length, a, b))
    for s in range(n):
        for t in range(length):
            for i in range(a):
                for j in range(b):
                    joint[s, t, i, j] = left[s, t, i] * right[s, t, j]
    return joint.reshape(n, length, a * b)


@compiled(inline="always")
def _floored(belief: Floats, emission: Floats, floor: float, chances: Floats) -> float:
    """Fill `chances` [V] with the floored predictions, and return their sum."""
    _advance(belief, emission, chances)
    total = 0.0
    for z in range(len(chances)):
        chances[z] = max(chances[z], floor)
        total += chances[z]
    return total


@compiled(inline="always")
def _normalise_or_restart(belief: Floats, ones: Floats, initial: Floats) -> None:
    largest, largest_one = 0.0, 0.0
    for j in range(len(belief)):
        largest, largest_one = max(largest, abs(belief[j])), max(largest_one, abs(ones[j]))
    if not abs(_normalise(belief, ones)) > 1e-12 * largest * largest_one:
        for j in range(len(belief)):
            belief[j] = initial[j]


@compiled(nogil=True)
def filter_floored(
    tokens: Ints,
    start: Floats,
    initial: Floats,
    operators: Floats,
    emission: Floats,
    ones: Floats,
    floor: float,
) -> tuple[Floats, Floats]:
    """Filter from `start` [n, S] with floored probabilities, which are finite for any operators.

    Returns the beliefs [n, L, S] and each token's log probability [n, L].
    """
    n, length = tokens.shape
    beliefs, log_probs = np.empty((n, length, len(ones))), np.empty((n, length))
    chances = np.empty(len(operators))
    for s in range(n):
        belief = start[s]
        for t in range(length):
            total = _floored(belief, emission, floor, chances)
            log_probs[s, t] = np.log(chances[tokens[s, t]]) - np.log(total)
            _advance(belief, operators[tokens[s, t]], beliefs[s, t])
            belief = beliefs[s, t]
            _normalise_or_restart(belief, ones, initial)
    return beliefs, log_probs


@compiled(nogil=True)
def draw_floored(
    uniform: Floats,
    initial: Floats,
    operators: Floats,
    emission: Floats,
    ones: Floats,
    floor: float,
) -> tuple[Ints, Floats]:
    """Draw tokens [n, L] and beliefs [n, L, S], with the probabilities of `filter_floored`."""
    n, length = uniform.shape
    tokens, beliefs = np.empty((n, length), np.int64), np.empty((n, length, len(ones)))
    chances, start = np.empty(len(operators)), initial.copy()
    for s in range(n):
        belief = start
        for t in range(length):
            _floored(belief, emission, floor, chances)
            tokens[s, t] = _pick(chances, uniform[s, t])
            _advance(belief, operators[tokens[s, t]], beliefs[s, t])
            belief = beliefs[s, t]
            _normalise_or_restart(belief, ones, initial)
    return tokens, beliefs


@compiled(nogil=True)
def log_forward(tokens: Ints, first: Floats, operators: Floats) -> Floats:
    """Return log P(the tokens so far, the state) [L, S] for one sequence of an HMM."""
    size = first.shape[1]
    logs = np.full((len(tokens), size), -np.inf)
    for j in range(size):
        logs[0, j] = np.log(first[tokens[0], j])
    for t in range(1, len(tokens)):
        for i in range(size):
            for j in range(size):
                chance = operators[tokens[t], i, j]
                if chance > 0.0:
                    logs[t, j] = np.logaddexp(logs[t, j], logs[t - 1, i] + np.log(chance))
    return logs


@compiled(nogil=True)
def draw_backward(tokens: Ints, log_beliefs: Floats, operators: Floats, uniform: Floats) -> Ints:
    """Draw hidden states [n, L] from last to first.

    P(i at t | j at t + 1) ∝ belief[t, i] T[token, i, j].
    """
    n, length, size = log_beliefs.shape
    states, weights = np.empty((n, length), np.int64), np.empty(size)
    for s in range(n):
        for t in range(length - 1, -1, -1):
            top = -np.inf
            for i in range(size):
                weights[i] = log_beliefs[s, t, i]
                if t + 1 < length:
                    weights[i] += np.log(operators[tokens[s, t + 1], i, states[s, t + 1]])
                top = max(top, weights[i])
            for i in range(size):
                weights[i] = np.exp(weights[i] - top)
            states[s, t] = _pick(weights, uniform[s, t])
    return states
