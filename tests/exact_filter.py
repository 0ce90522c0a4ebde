"""A process's ideal observer as a network, written without the code that it is used to test."""

import numpy as np
import torch

import probekit as pk
from probekit.models.model import Outputs


class ExactFilter(pk.Model):
    """With `bos`, the id after the symbols' starts each sequence. Forbidden words give NaN."""

    name = "exact filter"
    sites = default_sites = ("belief",)

    def __init__(self, process, context=10, dtype=torch.float64, bos=False):
        self.network, self.process, self.dtype = torch.nn.Identity(), process, dtype
        self.max_positions = self.training_length = context
        self.n_embeddings = self.n_logits = process.n_symbols
        if bos:
            self.bos, self.symbols = process.n_symbols, tuple(range(process.n_symbols))
            self.n_embeddings, self.training_length = process.n_symbols + 1, context - 1

    def _forward(self, ids, sites, edits):
        process, tokens = self.process, ids.numpy()[:, self._offset :]
        emission = (process.transitions @ process.ones).T
        beliefs = np.empty((*tokens.shape, process.n_states))
        with np.errstate(divide="ignore", invalid="ignore"):
            for t, token in enumerate(tokens.T):
                belief = process.first[token]
                for z in np.unique(token) if t else ():
                    belief[token == z] = beliefs[token == z, t - 1] @ process.transitions[z]
                beliefs[:, t] = belief / (belief @ process.ones)[:, None]
            chances = beliefs @ emission
            if self.bos is not None:
                first = np.tile(process.first @ process.ones, (len(ids), 1, 1))
                chances = np.concatenate([first, chances], axis=1)
                beliefs = np.pad(beliefs, ((0, 0), (1, 0), (0, 0)))
            logits = torch.tensor(np.log(chances.clip(min=0))).to(self.dtype)
        return Outputs(logits, {site: torch.tensor(beliefs) for site in sites})
