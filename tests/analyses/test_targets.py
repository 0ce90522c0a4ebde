import itertools

import numpy as np
import pytest

import probekit as pk
from probekit.evidence.named_targets import constrained_belief
from probekit.evidence.targets import make_targets, named_specs
from probekit.processes.rows import make_rows


def target(spec, process, length=4):
    rows = make_rows(process, length)
    return make_targets(named_specs(spec), {}, None, process, rows, 0)[0], rows


@pytest.mark.parametrize("process", [pk.mess3(0.15, 0.6), pk.random_hmm(4, 3, sparsity=0.3)])
def test_the_constrained_belief_follows_its_formula(process):
    tokens, operators, prior = process.sample(5, 7).tokens, process.transitions, process.initial
    found = constrained_belief(process, tokens)
    for n, d in np.ndindex(tokens.shape):
        expected = prior.copy()
        for s, token in enumerate(tokens[n, : d + 1]):
            seen = prior @ operators[token]
            expected += seen @ np.linalg.matrix_power(operators.sum(0), d - s) / seen.sum() - prior
        np.testing.assert_allclose(found[n, d], expected, atol=1e-12)


def test_after_one_token_the_constrained_belief_is_the_belief():
    found, rows = target("constrained_belief", pk.mess3())
    first = rows.position == 0
    np.testing.assert_allclose(found.values[first], rows.beliefs[first])


@pytest.mark.parametrize("steps", [1, 2, 3])
@pytest.mark.parametrize("process", [pk.rrxor(), pk.random_hmm(4, 2), pk.bloch_walk()])
def test_the_token_ahead_matches_a_sum_over_continuations(process, steps):
    def chance(word):
        state = process.initial
        for token in word:
            state = state @ process.transitions[token]
        return state @ process.ones

    found, rows = target(f"token_ahead.{steps}", process, 3)
    for row in range(len(rows)):
        prefix, expected = tuple(rows.prefix(row)), np.zeros(process.n_symbols)
        for later in itertools.product(range(process.n_symbols), repeat=steps):
            expected[later[-1]] += chance(prefix + later) / chance(prefix)
        np.testing.assert_allclose(found.values[row], expected, atol=1e-12)


def test_the_unexplained_belief_is_what_least_squares_leaves():
    process = pk.rrxor()
    found, rows = target("unexplained_belief", process, 8)
    chances, root = process.next_token_from(rows.beliefs), np.sqrt(rows.weight)[:, None]
    features = np.hstack([chances, np.log(chances.clip(min=1e-12))])
    fitted = features @ np.linalg.lstsq(root * features, root * rows.beliefs)[0]
    np.testing.assert_allclose(found.values, rows.beliefs - fitted, atol=1e-8)


def test_a_component_that_is_ruled_out_leaves_its_rows_out():
    found, rows = target("component.0", pk.mixture([pk.golden_mean(), pk.even()]), 6)
    for row in range(len(rows)):
        try:
            expected = pk.golden_mean().beliefs(rows.prefix(row))[-1]
        except pk.ProbekitError:
            assert not found.kept[row]
        else:
            np.testing.assert_allclose(found.values[row], expected, atol=1e-12)
    assert 0 < found.kept.sum() < len(rows)


def test_a_part_is_labelled_with_its_own_states():
    z1r = pk.z1r()
    process = pk.product([pk.even(), pk.mixture([pk.rrxor(), z1r])])
    expected = {
        "beliefs": process.states,
        "factor.0": pk.even().states,
        "factor.1.component.1": z1r.states,
        "factor.1.component.1.weighted": z1r.states,
        "factor.1.component.1.next_token": z1r.symbols,
        "factor.1.components": ("component.0", "component.1"),
        "token_ahead.2": process.symbols,
    }
    assert {name: target(name, process, 2)[0].labels for name in expected} == expected


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("belief", "Did you mean 'beliefs'"),
        ("token_ahead.0", "Unknown target"),
        ("unexplained_belief", "fix the belief"),
        (["beliefs", "beliefs"], "a name of its own"),
        (lambda tokens: tokens[:, 0], "A target function"),
        (lambda tokens: np.where(tokens, np.inf, 0), "not finite"),
    ],
)
def test_mistakes_are_refused(spec, message):
    with pytest.raises(pk.ProbekitError, match=message):
        target(spec, pk.mess3())
