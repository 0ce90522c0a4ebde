"""Networks as users write them."""

from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional as F

from probekit.models.devices import seeded


def built(kind, *args, **options):
    with seeded(0):
        return kind(*args, **options)


class Lstm(nn.Module):
    def __init__(
        self, vocabulary=3, batch_first=True, pack=lambda logits, hidden: logits, **options
    ):
        super().__init__()
        self.embed = nn.Embedding(vocabulary, 8)
        self.lstm = nn.LSTM(8, 12, batch_first=batch_first, **options)
        self.drop = nn.Dropout(0.5)
        self.head = nn.Linear(12 * (1 + self.lstm.bidirectional), vocabulary)
        self.pack = pack

    def forward(self, ids):
        hidden, _ = self.lstm(self.embed(ids))
        return self.pack(self.head(self.drop(hidden)), hidden)


class Encoder(nn.Module):
    """Takes [batch, time], and turns it for torch's time-first layers."""

    def __init__(self, masked=True):
        super().__init__()
        self.embed, self.pos = nn.Embedding(3, 16), nn.Parameter(torch.randn(6, 1, 16))
        layer = nn.TransformerEncoderLayer(16, 2, 32)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.head, self.masked = nn.Linear(16, 3), masked

    def forward(self, ids):
        length = ids.shape[1]
        mask = nn.Transformer.generate_square_subsequent_mask(length) if self.masked else None
        hidden = self.encoder(self.embed(ids.T) + self.pos[:length], mask)
        return self.head(hidden).transpose(0, 1)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.mlp = nn.LayerNorm(16), nn.Linear(16, 48), nn.Linear(16, 16)

    def forward(self, x):
        x = x + F.scaled_dot_product_attention(*self.qkv(self.norm(x)).chunk(3, -1), is_causal=True)
        return x + F.gelu(self.mlp(self.norm(x)))


class NanoGpt(nn.Module):
    """Ties its embeddings, and without targets gives only the last position's logits."""

    def __init__(self):
        super().__init__()
        self.config = SimpleNamespace(block_size=7)
        parts = {"wte": nn.Embedding(4, 16), "wpe": nn.Embedding(7, 16), "ln_f": nn.LayerNorm(16)}
        self.transformer = nn.ModuleDict(parts | {"h": nn.ModuleList([Block(), Block()])})
        self.lm_head = nn.Linear(16, 4, bias=False)
        self.transformer.wte.weight = self.lm_head.weight

    def forward(self, idx, targets=None):
        x = self.transformer.wte(idx) + self.transformer.wpe(torch.arange(idx.shape[1]))
        for block in self.transformer.h:
            x = block(x)
        x = self.transformer.ln_f(x)
        if targets is None:
            return self.lm_head(x[:, [-1]]), None
        logits = self.lm_head(x)
        return logits, F.cross_entropy(logits.view(-1, 4), targets.view(-1))


class Stepped(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.GRUCell(3, 5), nn.Linear(5, 3)

    def states(self, ids):
        state = None
        return torch.stack([state := self.cell(x, state) for x in F.one_hot(ids.T, 3).float()], 1)

    def forward(self, ids):
        return self.head(self.states(ids))


class Mixed(nn.Module):
    """An embedding, then any function of [batch, time, features]."""

    def __init__(self, mix):
        super().__init__()
        self.embed, self.out, self.mix = nn.Embedding(3, 8), nn.Identity(), mix

    def forward(self, ids):
        return self.out(self.mix(self.embed(ids)))
