import threading

import pandas as pd
import pytest
import torch
from threadpoolctl import threadpool_info, threadpool_limits

import probekit as pk
from probekit.threads import parallel_map, sharing_cores


@pytest.fixture
def allow():
    before = torch.get_num_threads()
    with threadpool_limits(1):

        def allow(count):
            threadpool_limits(count, "blas")
            torch.set_num_threads(count)

        yield allow
    torch.set_num_threads(before)


def settings():
    blas = {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}
    return torch.get_num_threads(), blas


def test_jobs_keep_their_order_and_to_the_threads_that_the_user_allows(allow):
    for count in (1, 2):
        allow(count)
        with sharing_cores():
            found = list(parallel_map(lambda n: (n, threading.get_ident()), range(50)))
        assert [n for n, _ in found] == list(range(50))
        threads = {thread for _, thread in found}
        assert len(threads) <= count and (threading.get_ident() in threads) == (count == 1)


def test_two_threads_give_the_figures_of_one_and_leave_the_settings_alone(allow):
    tables = []
    for count in (1, 2):
        allow(count)
        model = pk.transformer(pk.mess3(), n_ctx=8, n_layers=2, d_model=8, d_mlp=8)
        model.batch_cells = 4096
        pk.train(model, pk.mess3(), 5, progress=False)
        tables.append(pk.probe(model, pk.mess3(), untrained_draws=2, progress=False).table)
        assert settings() == (count, {count})
    pd.testing.assert_frame_equal(*tables, rtol=1e-9)


def test_an_error_gives_the_settings_back(allow):
    allow(2)
    model = pk.transformer(pk.mess3(), n_ctx=6, n_layers=1, d_model=8, d_mlp=8)
    with torch.no_grad():
        model.network.pos.weight[-1] = torch.inf
    with pytest.raises(pk.ProbekitError, match="not finite"):
        pk.probe(model, pk.mess3())
    assert settings() == (2, {2})
