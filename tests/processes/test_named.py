import re

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import pdist

import probekit as pk
from probekit.process_files.specs import build_process


def words(process, length):
    return {"".join(map(str, word)) for word in process.prefixes(length).tokens}


def all_words(length):
    return {format(number, f"0{length}b") for number in range(2**length)}


def bits_per_token(process):
    return process.optimal_loss(150)[-1] / np.log(2)


def test_mess3_has_the_papers_matrix():
    expected = [[0.765, 0.00375, 0.00375], [0.0425, 0.0675, 0.00375], [0.0425, 0.00375, 0.0675]]
    assert_allclose(pk.mess3().transitions[0], expected)
    assert_allclose(pk.mess3().initial, 1 / 3)


def test_mess3_treats_its_symbols_alike():
    process = pk.mess3(0.15, 0.6)
    batch = process.sample(5, 10)
    assert_allclose(process.beliefs((batch.tokens + 1) % 3), np.roll(batch.beliefs, 1, axis=-1))


def test_rrxor_has_the_published_counts():
    process = pk.rrxor()
    assert_allclose(process.initial, np.array([2, 1, 1, 1, 1]) / 6)
    assert len(process.belief_graph()) == 36
    assert len(words(process, 10)) == 436
    assert sum(len(words(process, length)) for length in range(1, 11)) == 1046
    assert bits_per_token(process) == pytest.approx(2 / 3, abs=1e-9)


def test_rrxor_emits_two_bits_and_their_xor():
    in_phase = pk.HMM(pk.rrxor(0.2, 0.7).transitions, [1, 0, 0, 0, 0]).prefixes(3)
    assert in_phase.tokens.tolist() == [[0, 0, 0], [0, 1, 1], [1, 0, 1], [1, 1, 0]]
    assert_allclose(in_phase.probabilities, np.outer([0.8, 0.2], [0.3, 0.7]).ravel())


def test_z1r_repeats_zero_one_random():
    cycles = {w for w in all_words(12) if re.fullmatch("(01.)*", w)}
    assert words(pk.z1r(), 9) == {w[phase : phase + 9] for w in cycles for phase in range(3)}
    assert bits_per_token(pk.z1r()) == pytest.approx(1 / 3, abs=1e-9)
    assert pk.z1r(0.2).first_token[1] == pytest.approx(1.2 / 3)


def test_the_even_process_forbids_odd_runs_of_ones():
    assert words(pk.even(), 9) == {w for w in all_words(9) if not re.search("01(11)*0", w)}
    assert_allclose(pk.even().initial, [2 / 3, 1 / 3])
    assert len(pk.even().belief_graph()) == 4
    assert bits_per_token(pk.even()) == pytest.approx(2 / 3, abs=1e-9)


def test_golden_mean_words_are_counted_by_fibonacci():
    assert [len(words(pk.golden_mean(), n)) for n in range(1, 8)] == [2, 3, 5, 8, 13, 21, 34]
    assert not any("00" in word for word in words(pk.golden_mean(), 8))
    assert_allclose(pk.golden_mean().optimal_loss(4), 2 / 3 * np.log(2))


def test_the_simple_nonunifilar_source_counts_its_ones():
    process, ones = pk.simple_nonunifilar(), np.arange(20)
    assert_allclose(process.beliefs([0] + [1] * 19)[:, 0], 1 / (ones + 1))
    assert bits_per_token(process) == pytest.approx(0.677867, abs=1e-6)


@pytest.mark.parametrize("value", [-0.1, 1.1, np.nan, "0.1", None, True])
@pytest.mark.parametrize(
    "make", [pk.mess3, pk.rrxor, pk.z1r, pk.even, pk.golden_mean, pk.simple_nonunifilar]
)
def test_parameters_must_be_probabilities(make, value):
    with pytest.raises(pk.ProbekitError, match="must be a finite number from 0 to"):
        make(value)


BEYOND_THE_NEXT_TOKEN = {
    "wing:alpha=0.8,x=0.25": [
        [[0, 0.1, 0], [0, 0.2, 0.05], [0.1, 0, 0]],
        [[0.8, 0, 0.1], [0.1, 0.6, 0.05], [0, 0.1, 0.8]],
    ],
    "strata:alpha=0.8,t0=0.25,t1=0.5": [
        np.diag([0.2, 0.4, 0]),
        [[0.6, 0.1, 0.1], [0.1, 0.4, 0.1], [0.1, 0.1, 0.8]],
    ],
    "arch:alpha=0.7": [
        np.diag([0.56, 0.14, 0.28, 0.42]),
        [[0, 0, 0, 0], [0, 0.28, 0, 0.04], [0, 0, 0.21, 0], [0, 0, 0, 0.112]],
        [[0.14, 0.1, 0.1, 0.1], [0.1, 0.28, 0.1, 0.06], [0.1, 0.1, 0.21, 0.1], [0.1] * 3 + [0.168]],
    ],
}


@pytest.mark.parametrize("spec", BEYOND_THE_NEXT_TOKEN)
def test_wing_strata_and_arch_match_a_sum_over_paths(spec, sum_over_paths):
    process, transitions = build_process(spec), np.array(BEYOND_THE_NEXT_TOKEN[spec], float)
    np.testing.assert_allclose(process.transitions, transitions, atol=1e-15)
    start = np.linalg.matrix_power(transitions.sum(axis=0), 500)[0]
    found = process.prefixes(4)
    joint = [sum_over_paths(transitions, start, tokens) for tokens in found.tokens]
    np.testing.assert_allclose(found.probabilities[:, None] * found.beliefs, joint, atol=1e-12)


@pytest.mark.parametrize(
    ("process", "is_fixed"),
    [(pk.mess3(), True), (pk.wing(), False), (pk.strata(), False), (pk.arch(), False)],
    ids=repr,
)
def test_whether_the_next_token_fixes_the_belief(process, is_fixed):
    """It does not where two reachable beliefs lie far apart and predict all but the same."""
    beliefs = process.sample(2000, 12).beliefs[:, -1]
    alike = pdist(process.next_token_from(beliefs), "chebyshev") < 1e-3
    widest = pdist(beliefs, "chebyshev")[alike].max()
    assert widest < 0.01 if is_fixed else widest > 0.1
