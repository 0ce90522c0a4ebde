"""Mamba and its relatives, whose decay and drive are selected by the input.

Further dimensions: E = 2D channels, H = D/N heads.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from probekit.errors import ProbekitError
from probekit.models.recurrent.layer import Inputs, RecurrentLayer


class CausalConvolution(nn.Module):
    """Replaces each channel of x [l, n, channels] by a weighted sum of its last four values."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(4, channels).uniform_(-0.5, 0.5))  # oldest first
        self.bias = nn.Parameter(torch.empty(channels).uniform_(-0.5, 0.5))

    def forward(self, x: Tensor) -> Tensor:
        padded = F.pad(x, (0, 0, 0, 0, 3, 0))
        total: Tensor = self.bias
        for start, weight in enumerate(self.weight):
            total = torch.addcmul(total, weight, padded[start : start + len(x)])
        return total


def log_uniform_steps(size: int) -> Tensor:
    """Draw step sizes dt from 0.001 to 0.1, uniformly in their logarithm."""
    return torch.empty(size).uniform_(math.log(1e-3), math.log(1e-1)).exp()


def step_bias(size: int) -> Tensor:
    """Draw biases whose softplus is a step size from `log_uniform_steps`."""
    return log_uniform_steps(size).expm1().log()


def count_heads(d_model: int, d_state: int) -> int:
    if d_model % d_state:
        raise ProbekitError(
            f"This layer has d_model / d_state heads, and {d_model} is not a multiple of "
            f"{d_state}. Choose a d_state that divides d_model."
        )
    return d_model // d_state


class Mamba(RecurrentLayer):
    """The Mamba block of Gu and Dao (2023). The state is [N, E].

    u = SiLU(conv(Ux)); B and C are linear in u, and dt is the softplus of a low-rank map of u
    h = exp(dt A) h + dt B u
    y = Wo[(C.h + Du) * SiLU(Zx)]
    """

    affine, default_d_state, lookback = True, 16, 3

    def __init__(self, d_model: int, d_state: int) -> None:
        super().__init__(d_model, d_state)
        channels, self.rank = 2 * d_model, math.ceil(d_model / 16)
        self.to_u = nn.Linear(d_model, channels, bias=False)
        self.to_z = nn.Linear(d_model, channels, bias=False)
        self.convolution = CausalConvolution(channels)
        self.select = nn.Linear(channels, self.rank + 2 * d_state, bias=False)
        self.to_dt = nn.Linear(self.rank, channels)
        self.to_dt.bias = nn.Parameter(step_bias(channels))
        self.a = nn.Parameter(torch.arange(1.0, d_state + 1).log()[:, None].repeat(1, channels))
        self.D = nn.Parameter(torch.ones(channels))
        self.out = nn.Linear(channels, d_model, bias=False)

    def initial(self, x: Tensor) -> Tensor:
        return x.new_zeros(x.shape[1], *self.a.shape)

    def prepare(self, x: Tensor) -> Inputs:
        u = F.silu(self.convolution(self.to_u(x)))
        low_rank, B, C = self.select(u).split([self.rank, self.d_state, self.d_state], dim=-1)
        dt = F.softplus(self.to_dt(low_rank))
        A = -self.a.exp().expand(len(x), -1, -1)
        return A, dt[:, :, None], (dt * u)[:, :, None], B[..., None], C[..., None], u

    def step(self, h: Tensor, *inputs: Tensor) -> Tensor:
        A, dt, dt_u, B, _, _ = inputs
        return torch.addcmul(torch.exp(dt * A) * h, B, dt_u)

    def read(self, h: Tensor, *inputs: Tensor) -> Tensor:
        *_, C, _ = inputs
        return (C * h).sum(dim=1)

    def output(self, reads: Tensor, x: Tensor, inputs: Inputs) -> Tensor:
        return self.out((reads + self.D * inputs[-1]) * F.silu(self.to_z(x)))


class NegativeMamba(RecurrentLayer):
    """Mamba with decays from -1 to 1 (Grazzi et al. 2025), in the form of Chung et al. (2026).

    dt = softplus(Wx + c)
    h = (2 exp(dt A) - 1) * h + dt * Bx, from h = 1/sqrt(N)
    y = GELU(Wo(Cx * h) + Dx + b)
    """

    affine = True

    def __init__(self, d_model: int, d_state: int) -> None:
        super().__init__(d_model, d_state)
        self.to_dt = nn.Linear(d_model, d_state)
        # dt starts near log 2, so with A = -1, -2, ... most decays start near -1.
        nn.init.normal_(self.to_dt.weight, std=0.02)
        nn.init.zeros_(self.to_dt.bias)
        nn.init.zeros_(self.out.get_parameter("bias"))
        self.a = nn.Parameter(torch.arange(1.0, d_state + 1).log())
        self.B = nn.Linear(d_model, d_state, bias=False)
        self.C = nn.Linear(d_model, d_state, bias=False)
        self.D = nn.Linear(d_model, d_model, bias=False)

    def initial(self, x: Tensor) -> Tensor:
        return x.new_full((x.shape[1], self.d_state), self.d_state**-0.5)

    def prepare(self, x: Tensor) -> Inputs:
        dt = F.softplus(self.to_dt(x))
        return 2 * torch.exp(dt * -self.a.exp()) - 1, dt * self.B(x), self.C(x), self.D(x)

    def step(self, h: Tensor, *inputs: Tensor) -> Tensor:
        decay, drive, _, _ = inputs
        return torch.addcmul(drive, decay, h)

    def output(self, reads: Tensor, x: Tensor, inputs: Inputs) -> Tensor:
        _, _, Cx, Dx = inputs
        return F.gelu(self.out(Cx * reads) + Dx)


class Mamba3(RecurrentLayer):
    """Mamba-3 (Lahoti et al. 2026), in the form of Chung et al. (2026). In each head:

        alpha = exp(-dt exp(a)); B and C are normalised, biased, and rotated in pairs by dt theta
        H = alpha H + (1 - lam) dt alpha u_{t-1} B_{t-1}' + lam dt u_t B_t'
        y = Wo[(HC + D * u) * SiLU(z)]

    The paper turns B and C back by the sum of all angles so far. Here the state turns forward by
    each angle instead. The outputs are the same, and the state means the same at every position.
    Pairs of columns are complex numbers, so the state is [H, N, N/2].

    B and C pass through a LayerNorm, or with `rms_norm` through an RMS norm without weights.
    """

    affine, default_d_state, lookback = True, 16, 1

    def __init__(self, d_model: int, d_state: int, *, rms_norm: bool = False) -> None:
        super().__init__(d_model, d_state)
        if d_state % 2:
            raise ProbekitError("mamba3 rotates pairs, so d_state must be even.")
        self.heads = heads = max(1, d_model // d_state)
        channels = heads * d_state
        self.sizes = [channels, channels, d_state, d_state, d_state // 2, heads, heads]
        self.project = nn.Linear(d_model, sum(self.sizes), bias=False)
        self.dt_bias = nn.Parameter(torch.empty(heads).uniform_(0.001, 0.1))
        self.a = nn.Parameter(torch.empty(heads).uniform_(-4, -1))
        self.B_norm, self.C_norm = (
            nn.RMSNorm(d_state, 1e-5, elementwise_affine=False)
            if rms_norm
            else nn.LayerNorm(d_state)
            for _ in "BC"
        )
        self.B_bias = nn.Parameter(torch.ones(heads, d_state))
        self.C_bias = nn.Parameter(torch.ones(heads, d_state))
        self.D = nn.Parameter(torch.ones(heads, d_state))
        self.out = nn.Linear(channels, d_model, bias=False)
        nn.init.normal_(self.project.weight, std=0.02)
        nn.init.normal_(self.out.weight, std=0.02)

    def initial(self, x: Tensor) -> Tensor:
        return _as_complex(x.new_zeros(x.shape[1], self.heads, self.d_state, self.d_state))

    def prepare(self, x: Tensor) -> Inputs:
        z, u, B, C, theta, dt, lam = self.project(x).split(self.sizes, dim=-1)
        u = u.unflatten(-1, (self.heads, self.d_state))
        B = self.B_norm(B)[:, :, None] + self.B_bias
        C = self.C_norm(C)[:, :, None] + self.C_bias
        dt, lam = F.softplus(dt + self.dt_bias)[..., None], torch.sigmoid(lam)[..., None]
        log_alpha, angle = -dt * self.a.exp()[:, None], dt * theta[:, :, None]
        return log_alpha, angle, (1 - lam) * dt, lam * dt, _delayed(u), _delayed(B), u, B, C, z

    def step(self, h: Tensor, *inputs: Tensor) -> Tensor:
        log_alpha, angle, old_share, new_share, old_u, old_B, u, B, _, _ = inputs
        turn = torch.polar(log_alpha.exp(), angle)[:, :, None]
        return turn * (h + _outer(old_share * old_u, old_B)) + _outer(new_share * u, B)

    def read(self, h: Tensor, *inputs: Tensor) -> Tensor:
        *_, C, _ = inputs
        return (_as_real(h) * C[:, :, None]).sum(dim=-1)

    def output(self, reads: Tensor, x: Tensor, inputs: Inputs) -> Tensor:
        *_, u, _, _, z = inputs
        return self.out((reads + self.D * u).flatten(-2) * F.silu(z))

    def _sweep(self, h: Tensor, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """Run the recurrence as masked attention, which forms no state but the last."""
        log_alpha, angle, old_share, new_share, old_u, old_B, u, B, C, _ = (
            tensor.movedim(0, 2) for tensor in inputs
        )  # [n, H, l, ...]
        h = _as_real(h + _outer(old_share[:, :, 0] * old_u[:, :, 0], old_B[:, :, 0]))
        log_decay, turned = log_alpha.cumsum(dim=2), angle.cumsum(dim=2)
        back = torch.complex(turned.cos(), -turned.sin())
        B, C = _as_real(_as_complex(B) * back), _as_real(_as_complex(C) * back)

        # weight[t, s] is the share of u_s B_s' in H_t: lam dt at once, the rest one step later.
        later_share = F.pad(old_share[:, :, 1:], (0, 0, 0, 1))
        decay = (log_decay - log_decay.mT).clamp(max=0).exp().tril()
        weight = decay * (new_share + later_share).mT - torch.diag_embed(later_share[..., 0])
        reads = (weight * (C @ B.mT)) @ u + log_decay.exp() * (C @ h.mT)
        last = log_decay[:, :, -1:].exp() * h + (weight[:, :, -1:] * u.mT) @ B
        return reads.movedim(2, 0), _as_complex(last) * back[:, :, -1:].conj()


def _delayed(x: Tensor) -> Tensor:
    return torch.cat([torch.zeros_like(x[:1]), x[:-1]])


def _outer(u: Tensor, B: Tensor) -> Tensor:
    return _as_complex(u[..., None] * B[..., None, :])


def _as_complex(x: Tensor) -> Tensor:
    return torch.view_as_complex(x.contiguous().unflatten(-1, (-1, 2)))


def _as_real(x: Tensor) -> Tensor:
    return torch.view_as_real(x).flatten(-2)
