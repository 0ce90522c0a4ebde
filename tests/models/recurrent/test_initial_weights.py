"""The nine layers of Chung, Choi and Kim (2026) start from the distributions of their code."""

import math

import numpy as np
import pytest
import torch
from scipy import stats

import probekit as pk

D, N, ORDER = 256, 64, 24


def between(low, high):
    return stats.uniform(low, high - low)


def fan_in(size):
    return between(-(size**-0.5), size**-0.5)


def normal(deviation):
    return stats.norm(0, deviation)


STACK = {
    "embed.weight": normal(0.02),
    "head.weight": fan_in((D + ORDER) / 6),  # Xavier's
    "head.bias": 0,
    "norms.0.weight": 1,
    "norms.0.bias": 0,
}
DENSE = dict.fromkeys(["W", "b", "U.weight", "U.bias"], fan_in(D))
GATED = DENSE | {"G.weight": normal(0.01), "G.bias": 1}
CONVOLVED = {
    **dict.fromkeys(["to_u.weight", "to_z.weight"], fan_in(D)),
    **dict.fromkeys(["convolution.weight", "convolution.bias"], fan_in(4)),
    "D": 1,
}
SIMPLE_AUSSM = CONVOLVED | {
    **dict.fromkeys(["to_theta.weight", "out.weight"], fan_in(D)),
    **dict.fromkeys("BC", normal(0.5**0.5)),  # the parts of a standard complex normal
    "to_theta.bias": between(-math.pi, math.pi),
}
LOG_RATES = np.log(np.arange(1, N + 1))
STARTS = {
    "linear": DENSE,
    "tanh": DENSE,
    "token_gated": GATED,
    "state_gated": GATED | {"V": normal(0.01)},
    "mamba": CONVOLVED
    | {
        **dict.fromkeys(["select.weight", "out.weight"], fan_in(2 * D)),
        "to_dt.weight": fan_in(D / 16),
        "to_dt.bias": lambda bias: stats.loguniform(0.001, 0.1).cdf(np.logaddexp(0, bias)),
        "a": LOG_RATES[:, None],
    },
    "negative_mamba": {
        **dict.fromkeys(["B.weight", "C.weight", "D.weight"], fan_in(D)),
        **dict.fromkeys(["to_dt.bias", "out.bias"], 0),
        "to_dt.weight": normal(0.02),
        "out.weight": fan_in(N),
        "a": LOG_RATES,
    },
    "mamba3": {
        **dict.fromkeys(["project.weight", "out.weight"], normal(0.02)),
        **dict.fromkeys(["B_bias", "C_bias", "D", "B_norm.weight", "C_norm.weight"], 1),
        **dict.fromkeys(["B_norm.bias", "C_norm.bias"], 0),
        "dt_bias": between(0.001, 0.1),
        "a": between(-4, -1),
    },
    "simple_aussm": SIMPLE_AUSSM,
    "aussm": SIMPLE_AUSSM | dict.fromkeys(["to_dt.weight", "to_dt.bias"], fan_in(D)),
}


@pytest.mark.parametrize("layer", STARTS)
def test_every_parameter_starts_as_in_the_paper(layer):
    d_state = None if "W" in STARTS[layer] else 4 if layer == "mamba3" else N  # 4 for many heads
    model = pk.recurrent(pk.group("S4"), layer, d_model=D, d_state=d_state)
    found = {name.removeprefix("layers.0."): p for name, p in model.network.state_dict().items()}
    expected = STACK | STARTS[layer]
    assert found.keys() == expected.keys()
    for name, start in expected.items():
        values = found[name].numpy()
        if callable(cdf := getattr(start, "cdf", start)):
            assert stats.kstest(values.ravel()[:20_000], cdf).pvalue > 1e-4, name
        else:
            assert np.allclose(values, start), name


def test_most_decays_of_negative_mamba_start_near_minus_one():
    layer = pk.recurrent(pk.group("C2"), "negative_mamba").network.layers[0]
    decay, *_ = layer.prepare(torch.ones(1, 1, 64))
    assert decay.median() < -0.99
