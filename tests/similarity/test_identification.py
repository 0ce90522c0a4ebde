from itertools import permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg
from scipy.special import log_softmax

import probekit as pk
from probekit import similarity as sim

seeds = st.integers(0, 2**32 - 1)


def model(rng, labels, width, n=200):
    return rng.normal(size=(n, width)), rng.normal(size=(labels, width))


def outputs(f, g, bias=0.0):
    return log_softmax(f @ g.T + bias, axis=1)


def nudged(rng, arrays, size):
    return [array + size * rng.normal(size=array.shape) for array in arrays]


@pytest.mark.parametrize(("labels", "width"), [(2, 8), (3, 64), (3, 1), (9, 3)])
@given(seed=seeds)
def test_equal_outputs_give_the_map_between_identified_subspaces(labels, width, seed):
    rng = np.random.default_rng(seed)
    (f, g), bias = model(rng, labels, width), rng.normal(size=labels)
    change = rng.normal(size=(width, width))
    f2, g2 = f @ change, g @ np.linalg.inv(change).T + rng.normal(size=width)
    found = sim.identifiability(outputs(f, g, bias), outputs(f2, g2, bias), unembeddings=(g, g2))
    assert found.rank == min(labels - 1, width)
    assert max(found.llv, found.fg, found.residual, *found.kl) < 1e-7
    assert found.bound_is_informative
    basis, basis2 = found.subspaces
    assert linalg.subspace_angles(basis, (g[1:] - g[0]).T).max() < 1e-6
    mapped = (f2 - f2.mean(0)) @ basis2 @ found.linear_map
    np.testing.assert_allclose(mapped, (f - f.mean(0)) @ basis, atol=1e-6)


@pytest.mark.parametrize(("labels", "width"), [(2, 1), (2, 5), (3, 2), (3, 9), (7, 2), (10, 4)])
@given(seed=seeds, size=st.sampled_from([1e-4, 1e-3, 1e-2, 0.1]))
def test_the_bound_holds_on_close_pairs(labels, width, seed, size):
    rng = np.random.default_rng(seed)
    first = model(rng, labels, width)
    found = sim.identifiability(outputs(*first), outputs(*nudged(rng, first, size)))
    assert all(found.conditions.values())
    assert 0 <= found.fg <= found.bound < np.inf
    assert found.bound_is_informative == (found.llv < 1 / (2 * found.rank))


def test_the_pivot_search_finds_the_least_t1():
    rng = np.random.default_rng(0)
    first = model(rng, 6, 2)
    a, b = outputs(*first), outputs(*nudged(rng, first, 0.2))

    def t1(pivot, left_out):
        return max(
            np.std(
                a[:, w] / np.std(a[:, y] - a[:, pivot]) - b[:, w] / np.std(b[:, y] - b[:, pivot])
            )
            for y in set(range(6)) - {pivot, left_out}
            for w in (y, pivot)
        )

    table = sim.identifiability(a, b).table["value"]
    assert table.t1 == pytest.approx(min(t1(*choice) for choice in permutations(range(6), 2)))
    assert sim.llv(a, b) == max(table.t1, table.t2, 1e-5 * table.t3, 1e-5 * table.t4)


def test_a_label_with_a_direction_of_its_own_is_never_left_out():
    rng = np.random.default_rng(0)
    f, g = model(rng, 6, 2)
    g[:, 1] = np.eye(6)[4]
    other = np.column_stack([f[:, 0], rng.normal(size=200)])
    found = sim.identifiability(outputs(f, g), outputs(other, g))
    assert 4 in found.settings["labels"]
    assert len(found.settings["labels"]) == 5
    assert found.residual == pytest.approx(0.5, abs=0.02)


def test_inputs_that_span_are_found_however_rare():
    logits = np.zeros((5000, 4))
    logits[:3, :3] = np.eye(3)
    found = sim.identifiability(*(log_softmax(scale * logits, axis=1) for scale in (1, 1.01)))
    assert found.rank == 3
    assert found.conditions["inputs_span"]


def test_unequal_ranks_void_the_bound():
    f, g = model(np.random.default_rng(0), 3, 2)
    found = sim.identifiability(outputs(f, g), outputs(f * [1, 0], g))
    assert found.ranks == (2, 1)
    assert not found.bound_is_informative
    assert "does not apply" in found.summary


def test_float32_rounding_adds_no_rank():
    f, g = (array.astype(np.float32) for array in model(np.random.default_rng(0), 40, 5))
    assert sim.identifiability(outputs(f, g), outputs(f, g).astype(float)).ranks == (5, 5)


def test_weights_count_as_copies():
    rng = np.random.default_rng(0)
    first, counts = model(rng, 5, 2), rng.integers(0, 4, 200)
    pair = outputs(*first), outputs(*nudged(rng, first, 0.1))
    weighted = sim.identifiability(*pair, weights=counts).table["value"]
    repeated = sim.identifiability(*(np.repeat(x, counts, 0) for x in pair)).table["value"]
    for figure in ("t1", "t3", "kl_a_b", "kl_b_a", "residual"):
        assert weighted[figure] == pytest.approx(repeated[figure])


def test_bad_input_is_refused_with_its_cause():
    f, g = model(np.random.default_rng(0), 4, 3)
    good = outputs(f, g)
    for other, options, cause in [
        (outputs(f, g[:3]), {}, "one alphabet"),
        (good[1:], {}, "200 rows"),
        (np.exp(good), {}, "log_softmax"),
        (np.where(good < -5, -np.inf, good), {}, "finite"),
        (outputs(0 * f, g), {}, "constant"),
        (good, {"rank": 4}, "rank is 4"),
        (good, {"unembeddings": (g.T, g)}, "labels, width"),
        (good, {"unembeddings": (g[:, :1], g)}, "cannot have given"),
    ]:
        with pytest.raises(pk.ProbekitError, match=cause):
            sim.identifiability(good, other, **options)


def test_the_published_rho_table(tmp_path):
    result = sim.kl_not_similarity()
    published = [0.887, 0.223, 0.037, 0.0055, 0.0008, 0.0001]
    assert list(result.table.kl) == pytest.approx(published, rel=0.05, abs=1e-4)
    assert list(result.table.llv) == pytest.approx([1.317] * 6, abs=0.02)
    assert result.table.cca.max() < 0.01
    assert "stay unrelated" in result.save(tmp_path).read_text()
