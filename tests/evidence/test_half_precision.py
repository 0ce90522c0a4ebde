"""Language models have huge coordinates and a huge first position, which must hide nothing."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LinearRegression

import probekit as pk
from probekit.linear.leace import leace
from probekit.linear.moments import Moments

PROCESS = pk.mess3()
BATCH = PROCESS.sample(300, 8)


def stored(outlier, dtype):
    rng = np.random.default_rng(0)
    x = BATCH.beliefs @ rng.normal(size=(3, 16))
    if outlier == "coordinate":
        x[..., 0] = 1000 * (1 + 0.01 * x[..., 0])
    else:
        x[:, 0] = 3000 * rng.normal(size=(3, 16))[BATCH.tokens[:, 0]]
    return torch.tensor(x).to(dtype)


@pytest.fixture(params=["coordinate", "position"])
def outlier(request):
    return request.param


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_probe_reads_it_and_does_not_call_it_misaligned(outlier, dtype):
    x = stored(outlier, getattr(torch, dtype))
    result = pk.probe_activations(x, BATCH.tokens, PROCESS, progress=False)
    assert result.table["r2"].item() > 0.999
    assert not result.warnings and result.settings["dtype"] == dtype


def test_the_estimators_the_eraser_and_the_measures_read_it_too(outlier):
    x, y = stored(outlier, torch.bfloat16).flatten(0, 1), BATCH.beliefs.reshape(-1, 3)
    wide = x.double().numpy()
    expected = LinearRegression().fit(wide, y).score(wide, y)
    assert pk.LinearProbe().fit(x, y).score(x, y) == pytest.approx(expected, abs=1e-3)
    for measure in (pk.similarity.predictivity, pk.similarity.cca):
        assert measure(x, y) == pytest.approx(measure(wide, y), abs=1e-3)
    erased = wide + leace(Moments.of(x, y)).shift(wide)
    assert np.abs(np.cov(erased.T, y.T)[:16, 16:]).max() < 1e-6
