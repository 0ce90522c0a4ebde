"""Networks whose contents are known by construction, for calibrating the verdict.

What each one knows is in its parameters, so that permuting them takes it away, as it would from
a trained network. Each has one site: `hidden`, or `hiding.hidden` where it is among distractors.
"""

import numpy as np
import torch
from torch import nn

import probekit as pk

WIDTH = 64


def parameter(values):
    return nn.Parameter(torch.tensor(np.array(values), dtype=torch.float32))


def lagged(tokens, n_lags, padding):
    """Return the last `n_lags` tokens at each position, the latest first. [n, L, n_lags]"""
    padded = nn.functional.pad(tokens, (n_lags - 1, 0), value=padding)
    return padded.unfold(1, n_lags, 1).flip(-1)


def table_entries(tokens, order, n_symbols):
    """Numbers the last `order` tokens at each position, with a digit for "before the start"."""
    digits = (n_symbols + 1) ** torch.arange(order)
    return (lagged(tokens, order, n_symbols) * digits).sum(dim=-1)


def widest_order(process):
    """Return the most tokens whose one-hot table fits in a site."""
    return int(np.log(WIDTH + 0.5) / np.log(process.n_symbols))


def unit_scale(process):
    """Return the factor that gives the belief's coordinates a standard deviation of about 1."""
    return float(1 / process.sample(500, 8).beliefs.std(axis=(0, 1)).mean())


def as_model(network):
    site = "hiding.hidden" if hasattr(network, "hiding") else "hidden"
    return pk.wrap(network, sites=[site], logits=isinstance(network, Filter))


class RecentTokens(nn.Module):
    """A random linear function of the last few tokens."""

    def __init__(self, n_symbols, n_lags, rng):
        super().__init__()
        self.table = parameter(rng.normal(size=(n_lags, n_symbols + 1, WIDTH)))
        self.hidden = nn.Identity()

    def forward(self, tokens):
        n_lags, n_entries, _ = self.table.shape
        recent = lagged(tokens, n_lags, n_entries - 1)
        self.hidden(self.table[torch.arange(n_lags), recent].sum(dim=-2))


class Hiding(nn.Module):
    """Mixes a signal with a random recurrent network's state, and adds noise to every coordinate.

    The noise is a hash of the prefix, since an activation may depend on nothing else.
    """

    def __init__(self, n_symbols, n_signals, noise, rng):
        super().__init__()
        n_distractors = WIDTH // 2
        self.drive = parameter(rng.normal(size=(n_symbols, n_distractors)))
        self.recur = parameter(rng.normal(size=(n_distractors,) * 2) / n_distractors**0.5)
        self.mixing = parameter(rng.normal(size=(n_signals + n_distractors, WIDTH)))
        self.register_buffer(
            "noise", noise * torch.tensor(rng.normal(size=(10_007, WIDTH))).float()
        )
        self.hidden = nn.Identity()

    def forward(self, tokens, signal):
        state = torch.zeros(len(tokens), len(self.recur))
        key, parts = torch.zeros_like(tokens[:, 0]), []
        for t in range(tokens.shape[1]):
            state = torch.tanh(state @ self.recur + self.drive[tokens[:, t]])
            key = (key * 131 + tokens[:, t] + 1) % len(self.noise)
            parts.append(torch.cat([signal[:, t], state], -1) @ self.mixing + self.noise[key])
        return self.hidden(torch.stack(parts, dim=1))


class Distractors(nn.Module):
    """The distractors and the noise, with nothing hidden among them."""

    def __init__(self, n_symbols, noise, rng):
        super().__init__()
        self.hiding = Hiding(n_symbols, 0, noise, rng)

    def forward(self, tokens):
        self.hiding(tokens, torch.zeros(*tokens.shape, 0))


class Filter(nn.Module):
    """Runs a process's exact filter and predicts from it.

    The site holds the `"beliefs"`, or only the `"next_token"` probabilities, or only a random
    tanh layer on those (`"bent"`), or only the `"first_state"`'s probability.
    """

    def __init__(self, process, noise, rng, holds="beliefs"):
        super().__init__()
        self.transitions, self.initial = parameter(process.transitions), parameter(process.initial)
        self.holds = holds
        self.scale = unit_scale(process)
        sizes = {"beliefs": process.n_states, "next_token": process.n_symbols, "bent": 16}
        n_signals = sizes.get(holds, 1)
        chances = process.next_token(process.sample(500, 8).tokens)
        self.centre, self.spread = chances.mean(), chances.std(axis=(0, 1)).mean()
        bends = rng.normal(size=(process.n_symbols + 1, n_signals)) if holds == "bent" else [0]
        self.bends = parameter(bends)
        self.hiding = Hiding(process.n_symbols, n_signals, noise, rng)

    def beliefs(self, tokens):
        belief, beliefs = self.initial.expand(len(tokens), -1), []
        for t in range(tokens.shape[1]):
            belief = torch.einsum("ni,nij->nj", belief, self.transitions[tokens[:, t]]) + 1e-12
            belief = belief / belief.sum(dim=-1, keepdim=True)
            beliefs.append(belief)
        return torch.stack(beliefs, dim=1)

    def forward(self, tokens):
        held = self.beliefs(tokens)
        chances = held @ self.transitions.sum(dim=-1).T + 1e-12
        if self.holds == "bent":
            unit = (chances - self.centre) / self.spread
            self.hiding(tokens, torch.tanh(unit @ self.bends[1:] + self.bends[0]))
        else:
            parts = {"beliefs": held, "next_token": chances, "first_state": held[..., :1]}
            self.hiding(tokens, self.scale * parts[self.holds])
        return chances.log()


class WindowFilter(nn.Module):
    """Holds the exact belief of an observer who sees only the last `window` tokens."""

    def __init__(self, process, window, noise, rng):
        super().__init__()
        self.n_symbols, self.window, self.scale = process.n_symbols, window, unit_scale(process)
        words = process.prefixes(window).tokens
        table = np.zeros(((self.n_symbols + 1) ** window, process.n_states))
        table[table_entries(torch.tensor(words), window, self.n_symbols)] = process.beliefs(words)
        self.table = parameter(table)
        self.hiding = Hiding(process.n_symbols, process.n_states, noise, rng)

    def beliefs(self, tokens):
        return self.table[table_entries(tokens, self.window, self.n_symbols)]

    def forward(self, tokens):
        self.hiding(tokens, self.scale * self.beliefs(tokens))


class NgramTable(nn.Module):
    """Looks up the mean belief, in a sample, given the last `order` tokens. There is no noise."""

    def __init__(self, process, length, rng, order=None):
        super().__init__()
        self.n_symbols, self.order = process.n_symbols, order or widest_order(process)
        batch = process.sample(5000, length, seed=int(rng.integers(2**31)))
        entries = table_entries(torch.tensor(batch.tokens), self.order, self.n_symbols).flatten()
        sums = np.zeros(((self.n_symbols + 1) ** self.order, process.n_states))
        np.add.at(sums, entries.numpy(), batch.beliefs.reshape(len(entries), -1))
        self.table = parameter(sums / np.maximum(sums.sum(axis=1, keepdims=True), 1))
        self.mixing = parameter(rng.normal(size=(process.n_states, WIDTH)))
        self.hidden = nn.Identity()

    def forward(self, tokens):
        self.hidden(self.table[table_entries(tokens, self.order, self.n_symbols)] @ self.mixing)
