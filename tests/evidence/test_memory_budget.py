"""However the sites are batched, and whichever solver reads them, the table is the same."""

import numpy as np
import pandas as pd
import pytest

import probekit as pk
from probekit.evidence import sources
from probekit.evidence.readouts import ridge

PROCESS = pk.mess3()
SHOWN = ["r2", "untrained_r2", "gain", "p_value", "window_gain", "verdict"]


def probe(length, **options):
    model = pk.transformer(PROCESS, n_ctx=length, n_layers=8, d_model=8, d_mlp=8, n_heads=1)
    passes, read = [], type(model).read

    def counted(self, batch, sites, **options):
        passes.append(batch.rows.start)
        return read(self, batch, sites, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(model), "read", counted)
        result = pk.probe(
            model, PROCESS, untrained_draws=2, concat=False, progress=False, **options
        )
    return result.table[SHOWN], passes.count(0) // 3


def test_a_small_budget_costs_passes_and_changes_nothing():
    expected, passes = probe(6)
    assert passes == 1
    for gigabytes, wanted in ((3e-4, 2), (2e-5, 16)):  # four sites kept at a time; each streamed
        table, passes = probe(6, max_memory_gb=gigabytes)
        pd.testing.assert_frame_equal(table, expected, rtol=1e-6)
        assert passes == wanted


def test_a_site_that_cannot_fit_is_refused():
    with pytest.raises(pk.ProbekitError, match="max_memory_gb is 1e-07"):
        probe(6, max_memory_gb=1e-7)


def test_few_rows_give_the_figures_of_a_covariance(monkeypatch):
    tokens, rng = PROCESS.sample(40, 8).tokens, np.random.default_rng(0)
    beliefs = PROCESS.beliefs(tokens)
    model, *twins = (np.tanh(beliefs @ rng.normal(size=(3, 270)) * s) for s in (3, 30, 31))

    def table():
        return pk.probe_activations(model, tokens, PROCESS, untrained=twins, progress=False)

    by_rows = table()
    for module in (ridge, sources):
        monkeypatch.setattr(module, "has_few_rows", lambda *sizes: False)
    by_moments = table()
    columns = ["r2", "untrained_r2", "shuffled_r2"]
    pd.testing.assert_frame_equal(by_rows.table[columns], by_moments.table[columns], atol=1e-4)
    x = model.reshape(-1, 270)
    np.testing.assert_allclose(
        by_rows.readout().predict(x), by_moments.readout().predict(x), atol=1e-3
    )
