"""The forms that `legacy=True` builds, and that checkpoints of the first release hold.

They differ from the paper's layers in their starts, and in what each docstring says. Keep the order
in which each makes its parameters: a stored training run is recognised by its initial weights.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from probekit.models.recurrent import dense, diagonal, mamba
from probekit.models.recurrent.layer import Inputs, RecurrentLayer


class Linear(dense.Linear):
    """No bias b, and always an output matrix. So too the other three dense layers."""

    default_d_state = 64

    def _build(self) -> None:
        self.W = nn.Parameter(nn.Linear(self.d_state, self.d_state).weight.detach())
        self.U = nn.Linear(self.d_model, self.d_state)

    def prepare(self, x: Tensor) -> Inputs:
        return (self.U(x),)


class Tanh(Linear, dense.Tanh):
    pass


class TokenGated(dense.TokenGated):
    default_d_state = 64

    def _build(self) -> None:
        self.W = nn.Parameter(nn.Linear(self.d_state, self.d_state).weight.detach())
        self.U = nn.Linear(self.d_model, self.d_state)
        self.b = nn.Parameter(torch.zeros(self.d_state))


class StateGated(TokenGated, dense.StateGated):
    pass


class Mamba(mamba.Mamba):
    """The same layer. Only the embedding and the readout around it start differently."""


class NegativeMamba(mamba.NegativeMamba):
    """dt starts between 0.001 and 0.1, so most decays start near +1 instead of -1."""

    def _start(self) -> None:
        self.to_dt.bias = nn.Parameter(mamba.step_bias(self.d_state))


class Mamba3(mamba.Mamba3):
    """B and C have an RMS norm with no weights, and D is one number for each head."""

    def _build(self) -> None:
        width, size = self.d_model, self.d_state
        heads = mamba.count_heads(width, size)
        self.project = nn.Linear(width, sum(self.sizes), bias=False)
        self.dt_bias = nn.Parameter(torch.zeros(heads))
        self.a = nn.Parameter(torch.empty(heads).uniform_(-4, -1))
        self.B_norm = self.C_norm = nn.RMSNorm(size, eps=1e-5, elementwise_affine=False)
        self.B_bias = nn.Parameter(torch.ones(heads, size))
        self.C_bias = nn.Parameter(torch.ones(heads, size))
        self.D = nn.Parameter(torch.ones(heads, 1))
        self.out = nn.Linear(width, width, bias=False)


class SimpleAUSSM(diagonal.SimpleAUSSM):
    """The angles come from the layer's input, and B and C are real and imaginary parts."""

    def _start(self) -> None:
        nn.init.normal_(self.to_theta.weight, std=0.01)
        nn.init.uniform_(self.to_theta.bias, -math.pi, math.pi)
        self.B = nn.Parameter(torch.randn(2, self.d_state, 1) / (2 * self.d_state) ** 0.5)
        self.C = nn.Parameter(torch.randn(2, self.d_state, 1) / (2 * self.d_state) ** 0.5)

    def prepare(self, x: Tensor) -> Inputs:
        u = F.silu(self.convolution(self.to_u(x)))
        return self._inputs(self.to_theta(x), self.B, self.C, self.dt(u), u)


class AUSSM(SimpleAUSSM, diagonal.AUSSM):
    """Also, dt comes from after the SiLU."""


LAYERS: dict[str, type[RecurrentLayer]] = {
    "linear": Linear,
    "tanh": Tanh,
    "token_gated": TokenGated,
    "state_gated": StateGated,
    "mamba": Mamba,
    "negative_mamba": NegativeMamba,
    "mamba3": Mamba3,
    "aussm": AUSSM,
    "simple_aussm": SimpleAUSSM,
}
