"""Layers whose transition is a complex diagonal: S4D, AUSSM, PD-SSM and a bare rotation."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from probekit.errors import require_int
from probekit.models.recurrent.layer import Inputs, RecurrentLayer
from probekit.models.recurrent.mamba import CausalConvolution, log_uniform_steps


def _turn(angle: Tensor) -> Tensor:
    """Return exp(i angle). torch.polar is several times slower on the CPU."""
    return torch.complex(angle.cos(), angle.sin())


def _complex_zeros(x: Tensor, *shape: int) -> Tensor:
    return torch.view_as_complex(x.new_zeros(x.shape[1], *shape, 2))


class S4D(RecurrentLayer):
    """The diagonal state-space model of Gu, Gupta, Goel and Ré (2022). The state is [N, D].

        h = exp(dt A) h + (exp(dt A) - 1)/A u
        y = 2 Re(C.h) + Du

    A GELU and a linear map follow, since nothing else would mix the channels.
    """

    affine, default_d_state = True, 16

    def __init__(self, d_model: int, d_state: int) -> None:
        super().__init__(d_model, d_state)
        self.log_dt = nn.Parameter(log_uniform_steps(d_model).log())
        self.log_damping = nn.Parameter(torch.full((d_state, d_model), math.log(0.5)))
        self.frequency = nn.Parameter(math.pi * torch.arange(d_state)[:, None].repeat(1, d_model))
        self.C = nn.Parameter(torch.randn(d_state, d_model, 2) * 0.5**0.5)
        self.D = nn.Parameter(torch.randn(d_model))
        self.out = nn.Linear(d_model, d_model)

    def initial(self, x: Tensor) -> Tensor:
        return _complex_zeros(x, self.d_state, self.d_model)

    def prepare(self, x: Tensor) -> Inputs:
        A = torch.complex(-self.log_damping.exp(), self.frequency)
        decay = torch.exp(self.log_dt.exp() * A)
        constants = decay, (decay - 1) / A, torch.view_as_complex(self.C)
        return *(constant.expand(len(x), -1, -1) for constant in constants), x[:, :, None]

    def step(self, h: Tensor, *inputs: Tensor) -> Tensor:
        decay, B, _, u = inputs
        return decay * h + B * u

    def read(self, h: Tensor, *inputs: Tensor) -> Tensor:
        _, _, C, _ = inputs
        return 2 * (C * h).sum(dim=1).real

    def output(self, reads: Tensor, x: Tensor, inputs: Inputs) -> Tensor:
        return self.out(F.gelu(reads + self.D * x))


class SimpleAUSSM(RecurrentLayer):
    """The adaptive unitary SSM with a fixed step, dt = 1, from Chung et al. (2026).

        v = conv(Ux), u = SiLU(v), theta = Wv / sqrt(D) + c
        h = exp(i theta) h + B u
        y = Wo[(Re C.h + Du) * SiLU(Zx)]

    B and C are complex constants, each stored as a modulus before a softplus, and a phase. The
    state is [2, N, D]: real and imaginary parts, which torch multiplies faster apart.

    With `select_from_input`, theta = Wx + c, and `AUSSM` computes dt from u in place of v.
    """

    affine, default_d_state, lookback = True, 8, 3

    def __init__(self, d_model: int, d_state: int, *, select_from_input: bool = False) -> None:
        super().__init__(d_model, d_state)
        self.select_from_input = select_from_input
        self.to_u = nn.Linear(d_model, d_model, bias=False)
        self.to_z = nn.Linear(d_model, d_model, bias=False)
        self.convolution = CausalConvolution(d_model)
        self.to_theta = nn.Linear(d_model, d_state * d_model)
        nn.init.uniform_(self.to_theta.bias, -math.pi, math.pi)
        self.B = nn.Parameter(torch.randn(2, d_state, 1) * 0.5**0.5)
        self.C = nn.Parameter(torch.randn(2, d_state, 1) * 0.5**0.5)
        self.D = nn.Parameter(torch.ones(d_model))
        self.out = nn.Linear(d_model, d_model, bias=False)

    def dt(self, v: Tensor) -> Tensor | float:
        return 1.0

    def initial(self, x: Tensor) -> Tensor:
        return x.new_zeros(x.shape[1], 2, self.d_state, self.d_model)

    def prepare(self, x: Tensor) -> Inputs:
        v = self.convolution(self.to_u(x))
        u = F.silu(v)
        if self.select_from_input:
            theta, dt = self.to_theta(x), self.dt(u)
        else:
            theta, dt = self.to_theta(v * self.d_model**-0.5), self.dt(v)
        B, C = (_from_polar(stored).expand(len(u), -1, -1, -1) for stored in (self.B, self.C))
        return theta.unflatten(-1, (self.d_state, self.d_model)), B, C, (dt * u)[:, :, None], u

    def step(self, h: Tensor, *inputs: Tensor) -> Tensor:
        theta, B, _, dt_u, _ = inputs
        (real, imaginary), cos, sin = h.unbind(1), theta.cos(), theta.sin()
        turned = torch.stack([cos * real - sin * imaginary, sin * real + cos * imaginary], dim=1)
        return torch.addcmul(turned, B, dt_u[:, None])

    def read(self, h: Tensor, *inputs: Tensor) -> Tensor:
        _, _, C, _, _ = inputs
        real, imaginary = (C * h).sum(dim=2).unbind(1)
        return real - imaginary

    def output(self, reads: Tensor, x: Tensor, inputs: Inputs) -> Tensor:
        return self.out((reads + self.D * inputs[-1]) * F.silu(self.to_z(x)))


class AUSSM(SimpleAUSSM):
    """The adaptive unitary SSM of Karuvally et al. (2025), in the form of Chung et al. (2026).

        dt = softplus(W'v + b)
        h = exp(i theta) h + B dt u

    The rest is as in `SimpleAUSSM`.
    """

    def __init__(self, d_model: int, d_state: int, *, select_from_input: bool = False) -> None:
        super().__init__(d_model, d_state, select_from_input=select_from_input)
        self.to_dt = nn.Linear(d_model, d_model)

    def dt(self, v: Tensor) -> Tensor:
        return F.softplus(self.to_dt(v))


def _from_polar(stored: Tensor) -> Tensor:
    """Return the real and imaginary parts [2, ...] of softplus(stored[0]) exp(i stored[1])."""
    modulus, phase = stored
    return F.softplus(modulus) * torch.stack([phase.cos(), phase.sin()])


class PDSSM(RecurrentLayer):
    """The PD-SSM of Terzić et al. (2025).

        h = P(x) D(x) h + Bx

    P has one 1 in each column, and D is a complex diagonal.
    """

    affine, default_d_state = True, 16

    def __init__(self, d_model: int, d_state: int, *, n_matrices: int = 8) -> None:
        super().__init__(d_model, d_state)
        self.select = nn.Linear(d_model, require_int("n_matrices", n_matrices, 1, 1024))
        self.matrices = nn.Parameter(torch.randn(n_matrices, d_state, d_state) / d_state**0.5)
        self.to_modulus = _perceptron(d_model, d_state)
        self.to_phase = _perceptron(d_model, d_state)
        self.B = nn.Linear(d_model, 2 * d_state, bias=False)
        self.out = nn.Linear(2 * d_state, d_model)

    def initial(self, x: Tensor) -> Tensor:
        return _complex_zeros(x, self.d_state)

    def prepare(self, x: Tensor) -> Inputs:
        mixed = torch.tensordot(self.select(x).softmax(dim=-1), self.matrices, 1)  # [from, to]
        P = torch.zeros_like(mixed).scatter_(-1, mixed.argmax(dim=-1, keepdim=True), 1.0)
        if mixed.requires_grad:  # straight through: the hard maximum, with a softmax's gradient
            soft = mixed.softmax(dim=-1)
            P = P + (soft - soft.detach())
        D = self.to_modulus(x) * _turn(2 * math.pi * self.to_phase(x))
        return P, D, self.B(x).unflatten(-1, (-1, 2))

    def step(self, h: Tensor, *inputs: Tensor) -> Tensor:
        P, D, Bx = inputs
        return torch.view_as_complex(torch.baddbmm(Bx, P.mT, torch.view_as_real(D * h)))

    def output(self, reads: Tensor, x: Tensor, inputs: Inputs) -> Tensor:
        return self.out(torch.view_as_real(reads).flatten(-2))


def _perceptron(d_in: int, d_out: int) -> nn.Module:
    return nn.Sequential(nn.Linear(d_in, d_in), nn.GELU(), nn.Linear(d_in, d_out), nn.Sigmoid())


class Rotation(RecurrentLayer):
    """The layer of the exact trackers, which turns a point on the unit circle.

    h = exp(i (direction(x) angle(x) + drift)) h, from h = 1
    """

    affine, default_d_state = True, 1
    out: nn.Linear

    def __init__(self, d_model: int, d_state: int) -> None:
        super().__init__(d_model, d_state)
        self.angle = nn.Linear(d_model, d_state, bias=False)
        self.direction = nn.Linear(d_model, d_state)
        self.drift = nn.Parameter(torch.zeros(d_state))
        self.out = nn.Linear(2 * d_state, d_model, bias=False)
        self.D = nn.Parameter(torch.zeros(d_model))

    def initial(self, x: Tensor) -> Tensor:
        return _complex_zeros(x, self.d_state) + 1

    def prepare(self, x: Tensor) -> Inputs:
        return (_turn(self.direction(x) * self.angle(x) + self.drift),)

    def step(self, h: Tensor, turn: Tensor) -> Tensor:
        return turn * h

    def output(self, reads: Tensor, x: Tensor, inputs: Inputs) -> Tensor:
        return self.out(torch.view_as_real(reads).flatten(-2)) + self.D * x
