"""Any HMM as a start, a transition matrix and an emission matrix, where it has that form."""

from typing import NamedTuple

import numpy as np

from probekit.arrays import Floats
from probekit.processes.hmm import HMM


class StateEmitting(NamedTuple):
    initial: Floats  # [S], of the state that emits the first token
    transition: Floats  # [from, to]
    emission: Floats  # [S, V]
    exact: bool  # False where the token depends on the state left, which `emission` averages over


def state_emitting(process: HMM) -> StateEmitting:
    initial = process.first.sum(axis=0)
    if process.matrices is not None:
        return StateEmitting(initial, *process.matrices, exact=True)
    transition = process.transitions.sum(axis=0)
    arrivals = process.transitions.sum(axis=1).T + 1e-200  # a state may have no way in
    emission = arrivals / arrivals.sum(axis=1, keepdims=True)
    exact = np.allclose(transition * emission.T[:, None], process.transitions, rtol=0, atol=1e-9)
    return StateEmitting(initial, transition, emission, exact)
