"""Each layer against a plain NumPy loop of its equation, on one sequence x [L, D].

The loops for the nine layers of Chung, Choi and Kim (2026) follow the equations of their code.
"""

import numpy as np
import pytest
import torch
from scipy.special import erf, softmax
from scipy.special import expit as sigmoid

from probekit.models.devices import seeded
from probekit.models.recurrent.dense import NONLINEARITIES
from probekit.models.recurrent.layer import Carry, flat_state, state_like
from probekit.models.recurrent.layer_names import LAYERS

D, N = 8, 4
PHI = {
    None: lambda h: h,
    "tanh": np.tanh,
    "relu": lambda h: np.maximum(h, 0),
    "max": lambda h: np.array([max(h[0], h[2]), max(h[1], h[3])] * 2),
    "min": lambda h: np.array([min(h[0], h[2]), min(h[1], h[3])] * 2),
    "groupsort": lambda h: np.sort(h.reshape(2, 2), axis=0)[::-1].ravel(),
    "layernorm": lambda h: (h - h.mean()) / np.sqrt(h.var() + 1e-5),
    "sphere": lambda h: h / np.linalg.norm(h),
}
CASES = [
    *((name, {}) for name in LAYERS),
    *(("linear", {"nonlinearity": phi}) for phi in NONLINEARITIES),
    ("token_gated", {"nonlinearity": "relu"}),
    ("state_gated", {"nonlinearity": "sphere"}),
    ("mamba3", {"rms_norm": True}),
    ("aussm", {"select_from_input": True}),
    ("deltanet", {"negative_eigenvalues": False}),
    ("deltaproduct", {"n_updates": 3}),
]
every_layer = pytest.mark.parametrize(("name", "options"), CASES, ids=str)


class Weights(dict):
    def __call__(self, name, x):
        return self[f"{name}.weight"] @ x + self.get(f"{name}.bias", 0)


def silu(x):
    return x * sigmoid(x)


def gelu(x):
    return x * (1 + erf(x / np.sqrt(2))) / 2


def softplus(x):
    return np.logaddexp(0, x)


def convolved(w, xs, t):
    taps = (w["convolution.weight"][3 - k] * w("to_u", xs[t - k]) for k in range(min(t + 1, 4)))
    return sum(taps) + w["convolution.bias"]


def rnn(w, xs, nonlinearity=None):
    h = np.zeros(len(w["W"]))
    for x in xs:
        gate = sigmoid(w("G", x) + w.get("V", 0 * w["W"]).T @ h) if "G.bias" in w else 1
        h = PHI[nonlinearity](gate * (w["W"].T @ h + w.get("b", 0)) + w("U", x))
        yield h if len(h) == D else w("out", h)


def gates(w, x, h, count):
    from_x = w["rnn.weight_ih_l0"] @ x + w["rnn.bias_ih_l0"]
    from_h = w["rnn.weight_hh_l0"] @ h + w["rnn.bias_hh_l0"]
    return from_x.reshape(count, N), from_h.reshape(count, N)


def gru(w, xs):
    h = np.zeros(N)
    for x in xs:
        from_x, from_h = gates(w, x, h, 3)
        r, z = sigmoid(from_x[:2] + from_h[:2])
        h = (1 - z) * np.tanh(from_x[2] + r * from_h[2]) + z * h
        yield w("out", h)


def lstm(w, xs):
    h, c = np.zeros((2, N))
    for x in xs:
        i, f, g, o = sum(gates(w, x, h, 4))
        c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
        h = sigmoid(o) * np.tanh(c)
        yield w("out", h)


def mamba(w, xs):
    h, A = np.zeros((2 * D, N)), -np.exp(w["a"].T)
    for t, x in enumerate(xs):
        u = silu(convolved(w, xs, t))
        low_rank, B, C = np.split(w("select", u), [1, 1 + N])
        dt = softplus(w("to_dt", low_rank))
        h = np.exp(dt[:, None] * A) * h + np.outer(dt * u, B)
        yield w("out", (h @ C + w["D"] * u) * silu(w("to_z", x)))


def negative_mamba(w, xs):
    h = np.full(N, N**-0.5)
    for x in xs:
        dt = softplus(w("to_dt", x))
        h = (2 * np.exp(-dt * np.exp(w["a"])) - 1) * h + dt * w("B", x)
        yield gelu(w("out", w("C", x) * h) + w("D", x))


def mamba3(w, xs, rms_norm=False):
    """As published: B and C are rotated by the running angle, and the state is not."""

    def rotated(v, name, head, angles):
        if rms_norm:
            v = v / np.sqrt(np.mean(v**2) + 1e-5)
        else:
            v = PHI["layernorm"](v) * w[f"{name}_norm.weight"] + w[f"{name}_norm.bias"]
        pairs = (v + w[f"{name}_bias"][head]).reshape(-1, 2)
        matrices = [[[np.cos(a), -np.sin(a)], [np.sin(a), np.cos(a)]] for a in angles]
        return np.einsum("pij,pj->pi", matrices, pairs).ravel()

    heads = D // N
    (H, previous), total = np.zeros((2, heads, N, N)), np.zeros((heads, N // 2))
    for x in xs:
        z, u, B, C, theta, dts, lams = np.split(
            w("project", x), np.cumsum([D, D, N, N, N // 2, heads])
        )
        y = []
        for i, u_i in enumerate(u.reshape(heads, N)):
            dt, lam = softplus(dts[i] + w["dt_bias"][i]), sigmoid(lams[i])
            total[i] += dt * theta
            alpha = np.exp(-dt * np.exp(w["a"][i]))
            now = np.outer(u_i, rotated(B, "B", i, -total[i]))
            H[i] = alpha * H[i] + (1 - lam) * dt * alpha * previous[i] + lam * dt * now
            previous[i] = now
            y.append(H[i] @ rotated(C, "C", i, -total[i]) + w["D"][i] * u_i)
        yield w("out", np.concatenate(y) * silu(z))


def aussm(w, xs, simple=False, select_from_input=False):
    """As the authors compute it: each drive is turned back by the sum of the angles so far."""
    total, drives = 0, 0
    B, C = (softplus(w[name][0, :, 0]) * np.exp(1j * w[name][1, :, 0]) for name in "BC")
    for t, x in enumerate(xs):
        v = convolved(w, xs, t)
        u = silu(v)
        dt = 1 if simple else softplus(w("to_dt", u if select_from_input else v))
        total += w("to_theta", x if select_from_input else v / np.sqrt(D)).reshape(N, D).T
        drives += np.exp(-1j * total) * np.outer(dt * u, B)
        read = ((np.exp(1j * total) * drives) @ C).real
        yield w("out", (read + w["D"] * u) * silu(w("to_z", x)))


def s4d(w, xs):
    h, A, dt = 0, -np.exp(w["log_damping"]) + 1j * w["frequency"], np.exp(w["log_dt"])
    for u in xs:
        h = np.exp(dt * A) * h + (np.exp(dt * A) - 1) / A * u
        yield w("out", gelu(2 * (w["C"] @ [1, 1j] * h).sum(axis=0).real + w["D"] * u))


def delta(w, xs, n_updates=2, negative_eigenvalues=True):
    heads = D // N
    S = np.zeros((heads, N, N))
    for x in xs:
        keys, values = (w(name, x).reshape(heads, n_updates, N) for name in ("to_k", "to_v"))
        betas = (1 + negative_eigenvalues) * sigmoid(w("to_beta", x)).reshape(heads, n_updates)
        for i, j in np.ndindex(heads, n_updates):
            k, beta = PHI["sphere"](keys[i, j]), betas[i, j]
            S[i] = (np.eye(N) - beta * np.outer(k, k)) @ S[i] + beta * np.outer(k, values[i, j])
        queries = w("to_q", x).reshape(heads, N)
        yield w("out", np.concatenate([S[i].T @ PHI["sphere"](queries[i]) for i in range(heads)]))


def pd_ssm(w, xs):
    h = np.zeros(N)
    for x in xs:
        mixed = np.einsum("k,kji->ij", softmax(w("select", x)), w["matrices"])
        P = mixed == mixed.max(axis=0)
        modulus, phase = (
            sigmoid(w(f"{name}.2", gelu(w(f"{name}.0", x)))) for name in ("to_modulus", "to_phase")
        )
        Bx = w("B", x).reshape(N, 2) @ [1, 1j]
        h = P @ np.diag(modulus * np.exp(2j * np.pi * phase)) @ h + Bx
        yield w("out", h.view(float))


LOOPS = {
    **dict.fromkeys(["linear", "token_gated", "state_gated"], rnn),
    **{loop.__name__: loop for loop in (gru, lstm, mamba, negative_mamba, mamba3, aussm, s4d)},
    "tanh": lambda w, xs: rnn(w, xs, "tanh"),
    "simple_aussm": lambda w, xs: aussm(w, xs, simple=True),
    "deltanet": lambda w, xs, **options: delta(w, xs, 1, **options),
    "deltaproduct": delta,
    "pd_ssm": pd_ssm,
}


def layer_and_inputs(name, options, d_state=N):
    """Every weight is disturbed, so that no term hides behind a zero or a one."""
    with seeded(0), torch.no_grad():
        layer = LAYERS[name](D, d_state, **options).double()
        for parameter in layer.parameters():
            parameter += 0.3 * torch.randn_like(parameter)
        return layer, torch.randn(11, 3, D, dtype=torch.float64)


@every_layer
def test_a_layer_computes_its_equation(name, options, d_state=N):
    layer, x = layer_and_inputs(name, options, d_state)
    weights = Weights({key: value.numpy() for key, value in layer.state_dict().items()})
    expected = [list(LOOPS[name](weights, xs.numpy(), **options)) for xs in x.unbind(1)]
    np.testing.assert_allclose(layer(x)[0].detach().transpose(0, 1), expected, atol=1e-10)


@pytest.mark.parametrize("name", ["linear", "tanh", "token_gated", "state_gated"])
def test_a_dense_state_as_wide_as_the_model_is_the_output(name):
    test_a_layer_computes_its_equation(name, {}, d_state=D)


@every_layer
def test_one_step_at_a_time_gives_the_outputs_and_gradients_of_the_whole_sequence(name, options):
    layer, x = layer_and_inputs(name, options)
    whole, end = layer(x)
    expected = torch.autograd.grad(whole.sin().sum(), list(layer.parameters()))
    for size, visit in [(1, lambda t, h: h), (4, None)]:  # a visit forces the step function
        carry, pieces = None, []
        for piece in x.split(size):
            y, carry = layer(piece, carry, visit)
            pieces.append(y)
        torch.testing.assert_close(torch.cat(pieces), whole)
        torch.testing.assert_close(carry.state, end.state)
        found = torch.autograd.grad(torch.cat(pieces).sin().sum(), list(layer.parameters()))
        torch.testing.assert_close(found, expected)


@every_layer
def test_superposition_holds_exactly_where_a_layer_is_declared_affine(name, options):
    layer, x = layer_and_inputs(name, options)
    blank = layer.initial(x)

    def after(h):
        return flat_state(layer(x[:2], Carry(state_like(blank, h), x[:0]))[1].state)

    with seeded(1):
        a, b = torch.randn(2, *flat_state(blank).shape, dtype=torch.float64)
    gap = (after(3 * a - 2 * b) - (3 * after(a) - 2 * after(b))).abs().max()
    assert gap < 1e-10 if layer.affine else gap > 1e-2


def test_mamba_matches_the_transformers_implementation():
    from transformers.models.mamba.modeling_mamba import MambaConfig, MambaMixer

    with seeded(0), torch.no_grad():
        peer = MambaMixer(MambaConfig(hidden_size=32, state_size=8), layer_idx=0).eval()
        for parameter in peer.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
        layer, x = LAYERS["mamba"](32, 8), torch.randn(3, 20, 32)
    to_u, to_z = peer.in_proj.weight.chunk(2)
    layer.load_state_dict(
        {
            "to_u.weight": to_u,
            "to_z.weight": to_z,
            "convolution.weight": peer.conv1d.weight[:, 0].T,
            "convolution.bias": peer.conv1d.bias,
            "select.weight": peer.x_proj.weight,
            "to_dt.weight": peer.dt_proj.weight,
            "to_dt.bias": peer.dt_proj.bias,
            "a": peer.A_log.T,
            "D": peer.D,
            "out.weight": peer.out_proj.weight,
        }
    )
    ours = layer(x.transpose(0, 1))[0].transpose(0, 1)
    torch.testing.assert_close(ours, peer(x), atol=1e-4, rtol=1e-4)
