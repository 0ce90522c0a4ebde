"""Layers whose state is one vector, mixed by a dense matrix: RNNs, gated RNNs, GRU and LSTM.

The first four are as in Chung, Choi and Kim (2026, arXiv 2605.07755).
"""

from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from probekit.errors import ProbekitError, require_choice
from probekit.models.recurrent.layer import Inputs, RecurrentLayer


def _pairwise(first: Callable[..., Tensor], second: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Return the map that takes coordinates a = i and b = i + N/2 to first(a, b), second(a, b)."""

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
PAIRWISE = ("max", "min", "groupsort")


class Linear(RecurrentLayer):
    """The linear RNN of Chung et al. (2026).

        h = phi(Wh + b + Ux + c)

    phi is the identity unless a nonlinearity is named. The output is h itself, or a linear map of
    it with `output_matrix` or where `d_state` is not `d_model`. W, U and the biases start uniform
    within 1/sqrt(fan-in).
    """

    default_d_state: ClassVar[int | None] = None

    def __init__(
        self,
        d_model: int,
        d_state: int,
        *,
        nonlinearity: str | None = None,
        output_matrix: bool = False,
    ) -> None:
        super().__init__(d_model, d_state)
        if nonlinearity is not None:
            require_choice("nonlinearity", nonlinearity, NONLINEARITIES)
        if nonlinearity in PAIRWISE and d_state % 2:
            raise ProbekitError(f"{nonlinearity} acts on pairs, so d_state must be even.")
        self.nonlinearity, self.affine = nonlinearity, nonlinearity is None
        recurrence = nn.Linear(d_state, d_state)
        self.W, self.b = recurrence.weight, recurrence.bias  # W acts as h @ W
        self.U = nn.Linear(d_model, d_state)
        if d_state == d_model and not output_matrix:
            self.out = nn.Identity()

    def phi(self, h: Tensor) -> Tensor:
        return h if self.nonlinearity is None else NONLINEARITIES[self.nonlinearity](h)

    def prepare(self, x: Tensor) -> Inputs:
        return (self.U(x) + self.b,)

    def step(self, h: Tensor, *inputs: Tensor) -> Tensor:
        (drive,) = inputs
        return self.phi(torch.addmm(drive, h, self.W))


class Tanh(Linear):
    """The RNN of Elman (1990), as in torch.

    h = tanh(Wh + b + Ux + c)
    """

    def __init__(self, d_model: int, d_state: int, *, output_matrix: bool = False) -> None:
        super().__init__(d_model, d_state, nonlinearity="tanh", output_matrix=output_matrix)


class TokenGated(Linear):
    """The RNN of Chung et al. (2026) whose gate sees only the token, so that it is affine.

    h = phi(sigmoid(Gx + e) * (Wh + b) + Ux + c)
    """

    def __init__(
        self,
        d_model: int,
        d_state: int,
        *,
        nonlinearity: str | None = None,
        output_matrix: bool = False,
    ) -> None:
        super().__init__(d_model, d_state, nonlinearity=nonlinearity, output_matrix=output_matrix)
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
    """The RNN of Chung et al. (2026) whose gate also sees the state.

    h = phi(sigmoid(Gx + Vh + e) * (Wh + b) + Ux + c)
    """

    def __init__(
        self,
        d_model: int,
        d_state: int,
        *,
        nonlinearity: str | None = None,
        output_matrix: bool = False,
    ) -> None:
        super().__init__(d_model, d_state, nonlinearity=nonlinearity, output_matrix=output_matrix)
        self.affine = False
        self.V = nn.Parameter(0.01 * torch.randn(d_state, d_state))

    def prepare(self, x: Tensor) -> Inputs:
        return self.G(x), self.U(x)

    def step(self, h: Tensor, *inputs: Tensor) -> Tensor:
        Gx, Ux = inputs
        gate = torch.sigmoid(torch.addmm(Gx, h, self.V))
        return self.phi(torch.addcmul(Ux, gate, torch.addmm(self.b, h, self.W)))


class GRU(RecurrentLayer):
    """The gated recurrent unit of Cho et al. (2014), as in torch. Biases are not shown.

    r, z = sigmoid(Ux + Wh), each with its own U and W
    h = z * h + (1 - z) * tanh(U'x + r * W'h)
    """

    def __init__(self, d_model: int, d_state: int) -> None:
        super().__init__(d_model, d_state)
        self.rnn = nn.GRU(d_model, d_state)

    def step(self, h: Tensor, x: Tensor) -> Tensor:
        return torch.gru_cell(x, h, *self.rnn.parameters())

    def _sweep(self, h: Tensor, inputs: Inputs) -> tuple[Tensor, Tensor]:
        states, last = self.rnn(inputs[0], h[None].contiguous())
        return states, last[0]


class LSTM(RecurrentLayer):
    """The LSTM of Hochreiter and Schmidhuber (1997), as in torch. Biases are not shown.

        i, f, o = sigmoid(Ux + Wh), each with its own U and W
        c = f * c + i * tanh(U'x + W'h)
        h = o * tanh(c)

    The state is h and then c, 2N numbers in all.
    """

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
