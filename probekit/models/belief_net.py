"""Belief Net (arXiv 2511.10571): an HMM's forward filter, with its matrices as the weights.

Dimensions: n sequences, L positions, S states, V symbols.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from probekit.arrays import to_numpy
from probekit.errors import ProbekitError, require_int
from probekit.models.edit import Edit
from probekit.models.model import Model, Outputs
from probekit.models.torch_state import isolated
from probekit.processes.hmm import HMM
from probekit.processes.operators import check_size
from probekit.processes.state_emitting import state_emitting

_ZERO = 1e-30  # stands in for a probability of 0, so that every logit and gradient is finite


class BeliefNet(nn.Module):
    """A differentiable HMM filter. Tokens [n, L] in; log P(next token) [n, L, V] out.

    Args:
        n_states: How many states.
        n_symbols: How many symbols.
        seed: Draws the logits, which start N(0, 1). None draws from torch's own generator.

    Attributes:
        initial_logits: For the state that emits the first token. [S]
        transition_logits: [from, to]
        emission_logits: [S, V]
    """

    def __init__(self, n_states: int, n_symbols: int, *, seed: int | None = None) -> None:
        super().__init__()
        self.n_states = require_int("n_states", n_states)
        self.n_symbols = require_int("n_symbols", n_symbols)
        check_size(n_symbols, n_states)
        generator = None
        if seed is not None:
            generator = torch.Generator().manual_seed(require_int("seed", seed, 0, 2**63 - 1))
        with isolated():
            self.initial_logits, self.transition_logits, self.emission_logits = (
                nn.Parameter(torch.randn(shape, generator=generator))
                for shape in [(n_states,), (n_states, n_states), (n_states, n_symbols)]
            )

    @classmethod
    @isolated()
    def from_process(cls, process: HMM, *, dtype: torch.dtype = torch.float32) -> Self:
        """Return the network that filters exactly as `process` does, such as a fitted HMM."""
        if not isinstance(process, HMM) or not (form := state_emitting(process)).exact:
            raise ProbekitError(
                "A Belief Net is an HMM whose token depends only on the state it reaches, and "
                f"{getattr(process, 'name', 'this')} is not one. Use HMM.from_matrices, or learn "
                "one with fit_hmm by belief_net or baum_welch."
            )
        network = cls(process.n_states, process.n_symbols, seed=0).to(dtype)
        with torch.no_grad():
            for logits, chances in zip(network._logits(), form[:3], strict=True):
                logits.copy_(torch.tensor(chances).clamp(min=_ZERO).log())
        return network

    @isolated()
    def to_process(self, *, symbols: Sequence[str] | None = None) -> HMM:
        """Return the HMM that the weights stand for now."""
        initial, transition, emission = (
            torch.tensor(to_numpy(logits)).double().softmax(-1) for logits in self._logits()
        )
        process = HMM.from_matrices(
            transition, emission, initial, name="a Belief Net's HMM", symbols=symbols
        )
        process.estimated = True
        return process

    def as_model(self) -> BeliefNetModel:
        """Return a model with these same weights, to train, probe, compare or save."""
        return BeliefNetModel(self)

    def forward(self, tokens: Tensor) -> Tensor:
        return self._predict(self._filter(tokens)[1])

    def beliefs(self, tokens: Tensor) -> Tensor:
        """Return the posterior [n, L, S] of the state that emitted each token."""
        return self._filter(tokens)[0]

    def _logits(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.initial_logits, self.transition_logits, self.emission_logits

    def _filter(
        self, tokens: Tensor, edit: Callable[[str, int, Tensor], Tensor] = lambda site, t, x: x
    ) -> tuple[Tensor, Tensor]:
        """Return the posteriors, and the priors for the next state, each [n, L, S]."""
        transition = self.transition_logits.softmax(-1)
        evidence = nn.functional.embedding(tokens, self.emission_logits.log_softmax(-1).T)
        prior, posteriors, priors = self.initial_logits.softmax(-1), [], []
        for t, log_likelihood in enumerate(evidence.unbind(-2)):
            posterior = (_log(prior) + log_likelihood).softmax(-1)  # b ∝ prior * C[:, z]
            posteriors.append(edit("posterior", t, posterior))
            prior = edit("prior", t, posteriors[-1] @ transition)  # b A
            priors.append(prior)
        return torch.stack(posteriors, -2), torch.stack(priors, -2)

    def _predict(self, priors: Tensor) -> Tensor:
        return _log(priors @ self.emission_logits.softmax(-1))  # b A C

    def extra_repr(self) -> str:
        return f"n_states={self.n_states}, n_symbols={self.n_symbols}"


class BeliefNetModel(Model):
    """A Belief Net as probekit sees it. An edit to either site carries forward."""

    kind = "belief_net"
    network: BeliefNet
    sites = editable_sites = ("posterior", "prior")
    default_sites = ("posterior",)

    def __init__(self, network: BeliefNet) -> None:
        self.network = network
        self.name = f"Belief Net ({network.n_states} states)"
        self.n_embeddings = self.n_logits = network.n_symbols

    def architecture(self) -> dict[str, Any]:
        return {"n_states": self.network.n_states, "n_symbols": self.network.n_symbols}

    @classmethod
    def from_architecture(cls, architecture: dict[str, Any]) -> Self:
        return cls(BeliefNet(architecture["n_states"], architecture["n_symbols"], seed=0))

    def reinitialised(self, seed: int) -> Model:
        twin = self.copy()
        twin.network.load_state_dict(BeliefNet(**self.architecture(), seed=seed).state_dict())
        return twin

    def _forward(self, ids: Tensor, sites: Sequence[str], edits: Sequence[Edit]) -> Outputs:
        def edited(site: str, position: int, x: Tensor) -> Tensor:
            for edit in edits:
                if edit.site == site and edit.covers(position):
                    x = edit.change(x[:, None])[:, 0]
            return x

        found = dict(zip(self.sites, self.network._filter(ids, edited), strict=True))
        return Outputs(self.network._predict(found["prior"]), {site: found[site] for site in sites})


def _log(chances: Tensor) -> Tensor:
    return chances.clamp(min=max(_ZERO, torch.finfo(chances.dtype).tiny)).log()
