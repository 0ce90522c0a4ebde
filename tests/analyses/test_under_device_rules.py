"""Each analysis gives the CPU's figures under an accelerator's rules, which need no accelerator."""

from functools import cache

import pandas as pd
import pytest
import torch

import probekit as pk
from tests.device_rules import pretend_device

MESS3, C2 = pk.mess3(), pk.group("C2")
COINS = pk.mixture([pk.HMM([[[1 - p]], [[p]]]) for p in (0.2, 0.8)], switch_rate=0.1)
PAIR = pk.product([MESS3, MESS3])
QUICK = {"untrained_draws": 2, "progress": False}


def transformer(process=MESS3, length=5):
    return pk.transformer(process, n_ctx=length, n_layers=1, d_model=8, d_mlp=8, n_heads=1)


def gru(process=MESS3):
    return pk.recurrent(process, "gru", d_model=4, d_state=4)


def from_tensors(device):
    tokens = MESS3.sample(100, 6).tokens
    stored = torch.tensor(MESS3.beliefs(tokens) ** 2, dtype=torch.float32).to(device)
    return pk.probe_activations(stored, tokens, MESS3, progress=False)


ANALYSES = {
    "probe": lambda d: pk.probe(transformer(), MESS3, device=d, **QUICK),
    "classes": lambda d: pk.probe(
        transformer(), MESS3, target="hidden_state", max_rows=500, device=d, **QUICK
    ),
    "probe_activations": from_tensors,
    "checkpoints": lambda d: pk.probe_checkpoints([transformer()], MESS3, device=d, **QUICK),
    "switch": lambda d: pk.probe_switch(transformer(COINS, 9), COINS, trials=50, device=d, **QUICK),
    "intervene": lambda d: pk.intervene(gru(), MESS3, length=5, trials=20, device=d, **QUICK),
    "window": lambda d: pk.intervene(transformer(), MESS3, window=2, trials=20, device=d, **QUICK),
    "localise": lambda d: pk.localise(transformer(), MESS3, device=d, **QUICK),
    "spectrum": lambda d: pk.spectrum(transformer(PAIR, 2), PAIR, max_rows=90, device=d, **QUICK),
    "compare": lambda d: pk.compare(transformer(), gru(), MESS3, device=d, **QUICK),
    "state_cost": lambda d: pk.similarity.state_cost(
        transformer(), MESS3, n_sequences=20, device=d, **QUICK
    ),
    "track": lambda d: pk.track(gru(C2), C2, length=10, n_sequences=10, device=d, progress=False),
}


@cache
def on_the_cpu(name):
    return ANALYSES[name]("cpu").table


@pytest.mark.parametrize("kind", ["mps", "cuda"])
@pytest.mark.parametrize("name", ANALYSES)
def test_it_mixes_no_devices_and_asks_for_no_float64(name, kind):
    expected = on_the_cpu(name)
    with pretend_device(kind):
        found = ANALYSES[name](kind).table
    pd.testing.assert_frame_equal(found, expected, atol=1e-3)
