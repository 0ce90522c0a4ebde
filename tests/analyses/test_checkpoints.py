"""The panels of the probe across training."""

import numpy as np
import pytest

import probekit as pk

MESS3 = pk.mess3()


@pytest.fixture(scope="module")
def across():
    models = {step: pk.BeliefNet.from_process(MESS3) for step in (1, 10, 100, 1000, 10_000)}
    return pk.probe_checkpoints(
        models, MESS3, length=7, max_rows=1200, untrained_draws=2, progress=False
    )


def titles(figure):
    return [ax.get_title().splitlines()[0] for ax in figure.axes]


def test_five_checkpoints_are_all_drawn_and_steps_chooses_among_them(across):
    assert len(across.plot("stages").axes) == 5
    assert titles(across.plot("stages", steps=[100, 1])) == ["Checkpoint 100", "Checkpoint 1"]
    with pytest.raises(pk.ProbekitError, match="1, 10, 100"):
        across.plot("stages", steps=[2])


def test_the_panels_have_more_prefixes_than_were_scored_and_an_exact_filter_reads_them(across):
    assert len(across._drawn) > 3 * across.settings["rows"]
    np.testing.assert_allclose(across._read[10], across._drawn, atol=1e-3)
