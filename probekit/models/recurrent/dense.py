"""Layers whose state is one vector, mixed by a dense matrix: RNNs, gated RNNs, GRU and LSTM."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from probekit.errors import ProbekitError, require_choice
from probekit.models.recurrent.layer import Inputs, RecurrentLayer


def _pairwise(first: Callable[..., Tensor], second: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Coordinates i and i + N/2 are a pair, which becomes (first(a, b), second(a, b))."""

    def phi(h: Tensor) -> Tensor:
        a, b = h.chunk(2, dim=-1)
        top = first(a, b)
        return torch.cat([top, top if second is first else second(a, b)], dim=-1)

    return phi


NONLINEARITIES: dict[str, Callable[[Tensor], Tensor]] = {
    "tanh": torch.tanh,
    "relu": torch.relu,
    "max": _pairwise(torch.maximum, torch.maximum),
    "min": _pairwise(torch.minimum, torch.minimum),
    "groupsort": _pairwise(torch.maximum, torch.minimum),
    "layernorm": lambda h: F.layer_norm(h, h.shape[-1:]),
    "sphere": lambda h: F.normalize(h, dim=-1),
}


class Linear(RecurrentLayer):
    """h = phi(Wh + Ux + c), where phi is the identity unless a nonlinearity is named."""

    def __init__(self, d_model: int, d_state: int, *, nonlinearity: str | None = None) -> None:
        super().__init__(d_model, d_state)
        if nonlinearity is not None:
            require_choice("nonlinearity", nonlinearity, NONLINEARITIES)
        if nonlinearity in ("max", "min", "groupsort") and d_state % 2:
            raise ProbekitError(f"{nonlinearity} acts on pairs, so d_state must be even.")
        self.nonlinearity, self.affine = nonlinearity, nonlinearity is None
        self.W = nn.Parameter(nn.Linear(d_state, d_state).weight.detach())  # acts as h @ W
        self.U = nn.Linear(d_model, d_state)

    def phi(self, h: Tensor) -> Tensor:
        return h if self.nonlinearity is None else NONLINEARITIES[self.nonlinearity](h)

    def prepare(self, x: Tensor) -> Inputs:
        return (self.U(x),)

    def step(self, h: Tensor, *inputs: Tensor) -> Tensor:
        (Ux,) = inputs
        return self.phi(torch.addmm(Ux, h, self.W))


class Tanh(Linear):
    """h = tanh(Wh + Ux + c)"""

    def __init__(self, d_model: int, d_state: int) -> None:
        super().__init__(d_model, d_state, nonlinearity="tanh")


class TokenGated(Linear):
    """h = phi(sigmoid(Gx + e) * (Wh + b) + Ux + c)"""

    def __init__(self, d_model: int, d_state: int, *, nonlinearity: str | None = None) -> None:
        super().__init__(d_model, d_state, nonlinearity=nonlinearity)
        self.b = nn.Parameter(torch.zeros(d_state))
        self.G = nn.Linear(d_model, d_state)
        nn.init.normal_(self.G.weight, std=0.01)
        nn.init.ones_(self.G.bias)

    def prepare(self, x: Tensor) -> Inputs:
        gate = torch.sigmoid(self.G(x))
        return gate, torch.addcmul(self.U(x), gate, self.b)

    def step(self, h: Tensor, *inputs: Tensor) -> Tensor:
        gate, drive = inputs
        return self.phi(torch.addcmul(drive, gate, h @ self.W))


class StateGated(TokenGated):
    """h = phi(sigmoid(Gx + Vh + e) * (Wh + b) + Ux + c)"""

    def __init__(self, d_model: int, d_state: int, *, nonlinearity: str | None = None) -> None:
        super().__init__(d_model, d_state, nonlinearity=nonlinearity)
        self.affine = False
        self.V = nn.Parameter(0.01 * torch.randn(d_state, d_state))

    def prepare(self, x: Tensor) -> Inputs:
        return self.G(x), self.U(x)

    def step(self, h: Tensor, *inputs: Tensor) -> Tensor:
        Gx, Ux = inputs
        gate = torch.sigmoid(torch.addmm(Gx, h, self.V))
        return self.phi(torch.addcmul(Ux, gate, torch.addmm(self.b, h, self.W)))


class GRU(RecurrentLayer):
    """torch's GRU."""

    def __init__(self, d_model: int, d_state: int) -> None:
        super().__init__(d_model, d_state)
        self.rnn = nn.GRU(d_model, d_state)

    def step(self, h: Tensor, x: Tensor) -> Tensor:
        return torch.gru_cell(x, h, *self.rnn.parameters())

    def _sweep(self, h: Tensor, inputs: Inputs) -> tuple[Tensor, Tensor]:
        states, last = self.rnn(inputs[0], h[None].contiguous())
        return states, last[0]


class LSTM(RecurrentLayer):
    """torch's LSTM. The state is the hidden vector and then the cell, 2N numbers in all."""

    def __init__(self, d_model: int, d_state: int) -> None:
        super().__init__(d_model, d_state)
        self.rnn = nn.LSTM(d_model, d_state)

    def initial(self, x: Tensor) -> Tensor:
        return x.new_zeros(x.shape[1], 2 * self.d_state)

    def step(self, h: Tensor, x: Tensor) -> Tensor:
        return torch.cat(torch.lstm_cell(x, h.chunk(2, dim=-1), *self.rnn.parameters()), dim=-1)

    def read(self, h: Tensor, x: Tensor) -> Tensor:
        return h[:, : self.d_state]

    def _sweep(self, h: Tensor, inputs: Inputs) -> tuple[Tensor, Tensor]:
        halves = tuple(half[None].contiguous() for half in h.chunk(2, dim=-1))
        hidden, last = self.rnn(inputs[0], halves)
        return hidden, torch.cat(last, dim=-1)[0]
