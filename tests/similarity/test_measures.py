import subprocess
import sys
import tracemalloc
from functools import partial

import numpy as np
import pytest
import torch
from ckatorch import cka_base
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg, spatial, stats

import probekit as pk
from probekit import similarity as sim

seeds = st.integers(0, 2**32 - 1)
MEASURES = {name: getattr(sim, name) for name in sim.IGNORES}
MEASURES["debiased cka"] = partial(sim.cka, debiased=True)
CHANGES = {
    "shift": lambda x, rng: x + 50 * rng.normal(size=x.shape[1]),
    "rotation": lambda x, rng: x @ stats.ortho_group.rvs(x.shape[1], random_state=rng),
    "overall scale": lambda x, rng: x * rng.uniform(3, 30),
    "coordinate scale": lambda x, rng: x * rng.permutation(np.geomspace(0.2, 9, x.shape[1])),
    "invertible map": lambda x, rng: x @ rng.normal(size=(x.shape[1], x.shape[1])),
    "bending": lambda x, rng: np.sinh(x / 2),
}


def related(rng, n=120, widths=(4, 4)):
    shared = rng.normal(size=(n, 3))
    return [shared @ rng.normal(size=(3, d)) + rng.normal(size=(n, d)) for d in widths]


@pytest.mark.parametrize("name", MEASURES)
@given(seed=seeds, side=st.integers(0, 1))
def test_ignores_what_it_declares_and_notices_the_rest(name, seed, side):
    rng = np.random.default_rng(seed)
    pair, measure = related(rng), partial(MEASURES[name], weights=rng.uniform(0.5, 2, 120))
    before = measure(*pair)
    for change, apply in CHANGES.items():
        changed = [apply(x, rng) if index == side else x for index, x in enumerate(pair)]
        ignored = abs(measure(*changed) - before) < 1e-7
        assert ignored == (change in sim.IGNORES[name.split()[-1]]), change


@pytest.mark.parametrize("metric", [sim.gulp, sim.procrustes, sim.shape_angle])
@given(seed=seeds, between=st.floats(0, 1))
def test_metrics_obey_the_triangle_inequality(metric, seed, between):
    rng = np.random.default_rng(seed)
    x, z, other = related(rng, widths=(4, 4, 7))
    distance = partial(metric, weights=rng.uniform(0.5, 2, 120))
    for y in (other, between * x + (1 - between) * z):  # the second is nearly tight
        assert distance(x, z) <= distance(x, y) + distance(y, z) + 1e-7
    assert distance(x, other) == pytest.approx(distance(other, x))
    assert distance(x, CHANGES["rotation"](x, rng)) < 1e-6


@pytest.mark.parametrize("debiased", [False, True])
@given(seed=seeds)
def test_cka_matches_ckatorch(debiased, seed):
    x, y = map(torch.tensor, related(np.random.default_rng(seed), widths=(5, 9)))
    expected = cka_base(x, y, unbiased=debiased).item()
    assert sim.cka(x, y, debiased) == pytest.approx(expected, abs=1e-12)


@given(seed=seeds)
def test_measures_match_their_definitions_on_whole_matrices(seed):
    x, y = related(np.random.default_rng(seed), n=80, widths=(3, 6))
    xc, yc = (x - x.mean(0)) / 80**0.5, (y - y.mean(0)) / 80**0.5
    close = partial(pytest.approx, abs=1e-10)

    correlations = np.cos(linalg.subspace_angles(xc, yc))
    assert sim.cca(x, y) == close(correlations.mean())
    assert sim.cca(x, y, squared=True) == close((correlations**2).mean())

    padded = np.pad(xc, ((0, 0), (0, 3)))
    rotation, _ = linalg.orthogonal_procrustes(padded, yc)
    assert sim.procrustes(x, y) == close(np.linalg.norm(padded @ rotation - yc))
    assert np.sin(sim.shape_angle(x, y)) ** 2 == close(spatial.procrustes(padded, yc)[2])

    kx, ky = (z @ np.linalg.solve(z.T @ z + 0.3 * np.eye(z.shape[1]), z.T) for z in (xc, yc))
    assert sim.gulp(x, y, penalty=0.3) == close(np.linalg.norm(kx - ky))

    distances = map(spatial.distance.pdist, (x, y))
    assert sim.rsa(x, y) == close(stats.pearsonr(*distances).statistic)
    cross = np.corrcoef(x.T, y[:, :3].T)[:3, 3:]
    assert sim.svd_distance(x, y[:, :3]) == close(1 - linalg.svdvals(cross).mean())


def test_procrustes_is_the_bures_distance_between_kernels():
    def root(kernel):
        values, vectors = np.linalg.eigh(kernel)
        return vectors * np.sqrt(np.where(values > 1e-11, values, 0)) @ vectors.T

    x, y = related(np.random.default_rng(0), n=40, widths=(3, 6))
    kx, ky = (_kernel(z) for z in (x, y))
    bures = np.sqrt(np.trace(kx + ky - 2 * root(root(kx) @ ky @ root(kx))))
    assert sim.procrustes(x, y) == pytest.approx(bures, abs=1e-10)


def _kernel(x):
    return (x - x.mean(0)) @ (x - x.mean(0)).T / len(x)


@pytest.mark.parametrize(
    "name", ["cka", "cca", "gulp", "procrustes", "shape_angle", "svd_distance"]
)
def test_a_weight_counts_as_that_many_copies(name):
    rng = np.random.default_rng(0)
    (x, y), counts = related(rng), rng.integers(0, 4, 120)
    x[counts == 0] = np.nan
    repeated = MEASURES[name](np.repeat(x, counts, 0), np.repeat(y, counts, 0))
    assert MEASURES[name](x, y, weights=counts) == pytest.approx(repeated, abs=1e-12)


def test_debiased_cka_averages_zero_on_noise_whatever_the_weights():
    rng = np.random.default_rng(0)
    weights, draws = rng.uniform(0.2, 3, 30), rng.normal(size=(200, 2, 30, 50))
    assert abs(np.mean([sim.cka(x, y, True, weights=weights) for x, y in draws])) < 0.015
    with pytest.warns(pk.ProbekitWarning, match="debiased=True"):
        assert sim.cka(*draws[0], weights=weights) > 0.5


def test_predictivity_is_held_out_and_has_a_direction():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(4000, 4))
    assert sim.predictivity(x, x[:, :1]) == pytest.approx(1)
    assert sim.predictivity(x[:, :1], x) == pytest.approx(0.25, abs=0.02)
    noise = np.tile(rng.normal(size=(2, 40, 60)), (1, 10, 1))  # memorable, were copies split up
    assert sim.predictivity(*noise) < 0.02
    assert sim.predictivity(*noise, groups=np.arange(400)) > 0.9


def test_rsa_on_a_sample_is_near_rsa_on_all():
    rng = np.random.default_rng(0)
    pair, weights = related(rng, n=1500), rng.exponential(size=1500)
    whole = sim.rsa(*pair, weights=weights)
    assert sim.rsa(*pair, weights=weights, max_rows=700) == pytest.approx(whole, abs=0.03)


def test_cca_tells_small_units_from_rounding():
    x, y = related(np.random.default_rng(0), n=500, widths=(6, 6))
    assert sim.cca(x * np.geomspace(1, 1e-10, 6), y) == pytest.approx(sim.cca(x, y), abs=1e-10)
    normed = torch.nn.functional.layer_norm(torch.tensor(x), (6,))  # which loses a direction
    assert sim.cca(normed.float(), y) == pytest.approx(sim.cca(normed[:, :5], y), abs=1e-5)
    assert sim.cka(torch.tensor(x, requires_grad=True).bfloat16(), x) > 0.999


@pytest.mark.parametrize("name", MEASURES)
def test_bad_input_is_refused_with_its_cause(name):
    x, y = related(np.random.default_rng(0))
    broken = y.copy()
    broken[7, 2] = np.inf
    for second, weights, cause in [
        (y[:-1], None, "120 rows and Y has 119"),
        (broken, None, r"Y\[7, 2\] is inf"),
        (np.full_like(y, 0.1), None, "Y is constant"),
        (y.reshape(10, 12, 4), None, "reshape"),
        (y.astype(str), None, "real numbers"),
        (y * 1e200, None, "overflow"),
        (y, -np.ones(120), "none negative"),
        (y, np.zeros(120), "Every weight is zero"),
    ]:
        with pytest.raises(pk.ProbekitError, match=cause):
            MEASURES[name](x, second, weights=weights)


def test_too_few_rows_never_give_a_bare_score():
    x, y = np.random.default_rng(0).normal(size=(2, 200, 32))
    with pytest.raises(pk.ProbekitError, match="too few"):
        sim.cca(x[:30], y[:30])
    with pytest.warns(pk.ProbekitWarning, match="only 200 effective"):
        sim.cca(x, y)
    with pytest.warns(pk.ProbekitWarning, match="only 20 effective distinct"):
        sim.cca(np.tile(x[:20], (50, 1)), np.tile(y[:20], (50, 1)))
    with pytest.warns(pk.ProbekitWarning, match="look close"):
        sim.gulp(x[:30], y[:30])


def test_a_memory_map_is_read_in_batches(tmp_path):
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (300_000, 64))
    x[:] = np.random.default_rng(0).random(x.shape, np.float32)
    tracemalloc.start()
    score = sim.cka(x, x, debiased=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert score == pytest.approx(1)
    assert peak < 2 * x.nbytes  # less than a float64 copy of one of the two


def test_the_measures_leave_torch_alone():
    code = "import sys, probekit as pk; pk.similarity.cka, pk.similarity.llv; print(*sys.modules)"
    assert b"torch" not in subprocess.check_output([sys.executable, "-c", code]).split()


@pytest.mark.filterwarnings("ignore::probekit.ProbekitWarning")
@pytest.mark.parametrize("widths", [(150_000, 9000), (9000, 4)])
def test_cka_of_few_rows_runs_at_any_width(widths):
    rng, n = np.random.default_rng(0), 20
    shared, weights = rng.normal(size=(n, 3)), rng.integers(0, 3, n)
    x, y = (shared @ rng.normal(size=(3, d)) + rng.normal(50, size=(n, d)) for d in widths)
    repeated = (z.repeat(weights, axis=0) for z in (x, y))
    k, m = ((z - z.mean(axis=0)) @ (z - z.mean(axis=0)).T for z in repeated)
    expected = (k * m).sum() / np.linalg.norm(k) / np.linalg.norm(m)
    assert pk.similarity.cka(x, y, weights=weights) == pytest.approx(expected, abs=1e-10)
    with pytest.raises(pk.ProbekitError, match="X is constant"):
        pk.similarity.cka(np.broadcast_to(x[0], x.shape), y)
