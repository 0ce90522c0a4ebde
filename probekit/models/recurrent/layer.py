"""What a recurrent layer is: a step function, and the loop that runs it.

Dimensions, here and in every layer: n sequences, l positions, D the width (`d_model`), N the state
size (`d_state`). Inside a layer time comes first, [l, n, ...], so that each step is contiguous.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from probekit.errors import ProbekitError

Inputs = tuple[Tensor, ...]


class Carry(NamedTuple):
    """What a layer needs in order to continue a sequence: its state and its latest inputs."""

    state: Tensor
    recent: Tensor  # its last `lookback` inputs


class RecurrentLayer(nn.Module):
    """A recurrent layer. For your own, subclass this, write `step`, and pass it to `recurrent`.

    By default the state is a vector of `d_state` zeros, `step` gets the layer's input as it is, and
    the output is a linear map of the state. Override `initial`, `prepare`, `read` or `output` to
    change one of these.

    Attributes:
        affine: Whether the new state is an affine function of the old one.
        default_d_state: The state size, unless one is given. None means `d_model`.
        lookback: How many earlier positions `prepare` reads, as a causal convolution does.
    """

    affine: bool = False
    default_d_state: ClassVar[int | None] = 64
    lookback: ClassVar[int] = 0

    def __init__(self, d_model: int, d_state: int) -> None:
        super().__init__()
        self.d_model, self.d_state = d_model, d_state
        self.out: nn.Module = nn.Linear(d_state, d_model)

    def step(self, h: Tensor, *inputs: Any, **_: Any) -> Tensor:
        """Return the next state, from h [n, ...] and one position of each tensor from `prepare`."""
        raise ProbekitError(f"{type(self).__name__} needs a method step(self, h, x).")

    def initial(self, x: Tensor) -> Tensor:
        """Return the state before any token, real or complex, for the inputs x [l, n, D]."""
        return x.new_zeros(x.shape[1], self.d_state)

    def prepare(self, x: Tensor) -> Inputs:
        """Return the inputs of `step` for every position at once, from the inputs x [l, n, D]."""
        return (x,)

    def read(self, h: Tensor, *inputs: Any, **_: Any) -> Tensor:
        """Return what `output` needs of one position's state, given the inputs of `step`."""
        return h

    def output(self, reads: Tensor, x: Tensor, inputs: Inputs) -> Tensor:
        """Return the layer's outputs [l, n, D], from what `read` gave at every position."""
        return self.out(reads)

    def _sweep(self, h: Tensor, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """Return `read` at every position, and the last state. Override it with a faster way."""
        return self._loop(h, inputs, None)

    def _loop(
        self, h: Tensor, inputs: Inputs, visit: Callable[[int, Tensor], Tensor] | None
    ) -> tuple[Tensor, Tensor]:
        step, read, reads = self.step, self.read, []
        # unbind has one backward node for all positions; indexing would fill a tensor for each.
        for t, now in enumerate(zip(*(tensor.unbind() for tensor in inputs), strict=True)):
            h = step(h, *now) if visit is None else visit(t, step(h, *now))
            reads.append(read(h, *now))
        return torch.stack(reads), h

    def forward(
        self,
        x: Tensor,
        carry: Carry | None = None,
        visit: Callable[[int, Tensor], Tensor] | None = None,
        inputs: Inputs | None = None,
    ) -> tuple[Tensor, Carry]:
        """Return the outputs [l, n, D] for the inputs x [l, n, D], and the carry to continue from.

        `visit(t, state)` sees each new state and returns the one to go on with. `inputs` is what
        `prepare` would give, where the caller has it already.
        """
        h, recent = (self.initial(x), x[:0]) if carry is None else carry
        window = torch.cat([recent, x]) if len(recent) else x
        inputs = self.prepare(window) if inputs is None else inputs
        if len(recent):
            inputs = tuple(tensor[len(recent) :] for tensor in inputs)
        reads, h = self._sweep(h, inputs) if visit is None else self._loop(h, inputs, visit)
        return self.output(reads, x, inputs), Carry(
            h, window[max(0, len(window) - self.lookback) :]
        )


def flat_state(h: Tensor) -> Tensor:
    """Return a state as real numbers [n, d], with the parts of a complex number side by side."""
    return (torch.view_as_real(h) if h.is_complex() else h).flatten(1)


def state_like(h: Tensor, flat: Tensor) -> Tensor:
    """Return a state that `flat_state` flattened in the shape and type of h."""
    if h.is_complex():
        return torch.view_as_complex(flat.reshape(*h.shape, 2).contiguous())
    return flat.reshape(h.shape)
