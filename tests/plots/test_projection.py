import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy.spatial.distance import pdist

import probekit as pk
from probekit.plots.beliefs import side_by_side
from probekit.plots.projection import Projection
from probekit.plots.projection_3d import Projection3D


def test_the_triangle_keeps_the_shape_of_three_state_beliefs():
    beliefs = pk.mess3().prefixes(3).beliefs
    np.testing.assert_allclose(pdist(Projection(beliefs)(beliefs)), 1.5**0.5 * pdist(beliefs))


def test_more_states_are_shown_by_their_two_largest_components():
    beliefs = pk.random_hmm(6, 3).sample(50, 8).beliefs.reshape(-1, 6)
    largest = np.linalg.eigvalsh(np.cov(beliefs.T, bias=True))[:-3:-1]
    np.testing.assert_allclose(Projection(beliefs)(beliefs).var(axis=0), largest)


@pytest.mark.parametrize("make", [pk.mess3, pk.even, pk.rrxor, pk.bloch_walk])
def test_every_belief_is_drawn_on_the_axes_given(make):
    ax = Figure().subplots()
    assert pk.plots.simplex(make().sample(20, 5).beliefs, ax=ax) is ax
    points = ax.collections[0].get_offsets()
    assert len(points) == 100 and all(ax.viewLim.contains(*point) for point in points)


def test_the_graph_has_an_arrow_for_each_possible_token():
    graph = pk.z1r().belief_graph()
    assert len(pk.plots.belief_graph(graph).patches) == np.count_nonzero(graph.probabilities)


def test_three_dimensions_keep_the_shape_of_four_states_and_the_largest_components_of_more():
    four = np.random.default_rng(0).dirichlet(np.ones(4), 30)
    np.testing.assert_allclose(pdist(Projection3D(four)(four)), (4 / 3) ** 0.5 * pdist(four))
    six = np.random.default_rng(0).dirichlet(np.arange(1, 7), 200)
    variances, found = np.linalg.eigvalsh(np.cov(six.T))[::-1], Projection3D(six)
    np.testing.assert_allclose(found.shares, variances[:3] / variances.sum())
    along = found(six).var(axis=0)
    np.testing.assert_allclose(along / along[0], variances[:3] / variances[0])


@pytest.mark.parametrize("make", [pk.mess3, pk.even, pk.rrxor])
def test_beliefs_go_on_the_users_own_3d_axes(make):
    ax = Figure().add_subplot(projection="3d")
    assert pk.plots.simplex(make().sample(20, 5).beliefs, ax=ax) is ax
    points = np.array(ax.collections[0]._offsets3d).T
    assert points.shape == (100, 3) and np.linalg.norm(points, axis=1).max() == pytest.approx(1)


def test_each_of_rrxors_beliefs_has_a_place_and_a_colour_of_its_own():
    beliefs = pk.rrxor().belief_graph().beliefs
    view = Projection(beliefs)
    apart = pdist(view(beliefs))
    assert apart.min() > 0.015 * apart.max()
    assert (apart <= pdist(beliefs) + 1e-9).all()  # turned, not stretched
    assert pdist(view.colours).min() > 0.1


def test_a_readout_that_overshoots_is_shown_whole_and_a_wild_one_does_not_shrink_the_rest():
    beliefs = pk.rrxor().belief_graph().beliefs
    view, centred = Projection(beliefs), beliefs - beliefs.mean(axis=0)
    for ax in side_by_side({"true": beliefs, "read": beliefs + 0.6 * centred}, view).axes:
        assert all(ax.viewLim.contains(*point) for point in ax.collections[0].get_offsets())
    low, high = view.limits_round([1000 * centred])
    assert (high - low < 3 * np.ptp(view(beliefs), axis=0)).all()
