"""Trackers whose weights are set by hand: the ground truth for the diagnostics.

Write each element as r^a s^b, with b always 0 in a cyclic group. The product with r^a' s^b' is
r^(a ± a') s^(b + b'), where the sign is (-1)^b. So one layer flips a sign to keep b, and steers the
direction in which a second layer turns to keep a.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from probekit.arrays import Ints
from probekit.errors import ProbekitError, require_number
from probekit.models.recurrent.adapter import Blueprint, Recurrent
from probekit.models.recurrent.diagonal import Rotation
from probekit.models.torch_state import isolated
from probekit.processes.groups import Group

# The residual stream: two angles that the token asks for, then what the layers write.
_TURN, _FLIP, _COS, _SIN, _SIGN = range(5)


@isolated()
def exact_tracker(group: Group, *, drift: float = 0.0) -> Recurrent:
    """Build an affine recurrent model, in float64, that tracks a cyclic or dihedral group exactly.

    Args:
        group: Cyclic, such as C2 or C6, or dihedral, such as S3 or D4.
        drift: Radians added to the rotation at every step. With k rotations, the tracker is then
            wrong after π / (k drift) steps.
    """
    if not isinstance(group, Group):
        raise ProbekitError("exact_tracker takes a group, such as group('C6').")
    drift = require_number("drift", drift, -math.pi, math.pi)
    elements = _as_rotations_and_reflections(group)  # [b, a]
    flips, turns = np.divmod(np.argsort(elements.ravel()), elements.shape[1])
    angle, sign = torch.tensor(2 * np.pi * turns / elements.shape[1]), torch.tensor(1.0 - 2 * flips)

    sizes = group.n_symbols, group.n_states, len(elements), _SIGN + 1, 1
    model = Recurrent(Blueprint(Rotation, *sizes, bare=True))
    model.name = "exact tracker" + (f" with drift {drift:g}" if drift else "")
    network = model.network.double()
    with torch.no_grad():
        for parameter in network.parameters():
            parameter.zero_()
        # The second layer reads the sign after this token's flip, so the token undoes its own.
        network.embed.weight[:, _TURN] = (sign * angle)[list(group.generators)]
        network.embed.weight[:, _FLIP] = (1 - sign)[list(group.generators)] * math.pi / 2
        _set_layers(list(network.layers), drift)
        readout: Tensor = network.head.weight
        readout[:, _COS], readout[:, _SIN], readout[:, _SIGN] = angle.cos(), angle.sin(), sign
    return model


def _set_layers(layers: list[Any], drift: float) -> None:
    *parities, turner = layers
    turner.angle.weight[0, _TURN] = turner.out.weight[_COS, 0] = turner.out.weight[_SIN, 1] = 1
    turner.drift[0] = drift
    turner.D[[_TURN, _FLIP]] = -1  # wipes the token, so that the readout sees the state alone
    if not parities:
        turner.direction.bias[0] = 1
    for parity in parities:
        parity.angle.weight[0, _FLIP] = parity.direction.bias[0] = parity.out.weight[_SIGN, 0] = 1
        turner.direction.weight[0, _SIGN] = 1


def _as_rotations_and_reflections(group: Group) -> Ints:
    """Return the index of r^a s^b at [b, a]: one row if the group is cyclic, two if dihedral."""
    table = group.table
    cycles = (_powers(group, element) for element in range(group.n_states))
    powers = max(cycles, key=len)
    if len(powers) == group.n_states:
        return powers[None]
    outside = np.setdiff1d(np.arange(group.n_states), powers)
    if len(outside) == len(powers) and (table[outside, outside] == group.identity).all():
        return np.stack([powers, table[powers, outside[0]]])
    raise ProbekitError(
        f"{group.name} is neither cyclic nor dihedral, so there is no exact tracker for it. "
        "Train a model with recurrent and train instead."
    )


def _powers(group: Group, element: int) -> Ints:
    powers = [group.identity]
    while (following := int(group.table[powers[-1], element])) != group.identity:
        powers.append(following)
    return np.array(powers)
