"""A process that needs the token before last, and a transformer built by hand to predict it."""

import numpy as np
import torch

import probekit as pk

LENGTH, REPEAT = 8, 0.9
ENTROPY = -REPEAT * np.log(REPEAT) - (1 - REPEAT) * np.log(1 - REPEAT)
TOKEN, WORK, COPY = LENGTH, LENGTH + 1, LENGTH + 2  # coordinates of the stream, after the positions


def echo():
    """Each token repeats the one two back, nine times in ten. The state is the last two tokens."""
    transitions = np.zeros((2, 4, 4))
    for before, last, token in np.ndindex(2, 2, 2):
        chance = REPEAT if token == before else 1 - REPEAT
        transitions[token, 2 * before + last, 2 * last + token] = chance
    return pk.HMM(transitions, name="echo")


def previous(tokens):
    return np.hstack([np.full((len(tokens), 1), np.nan), tokens[:, :-1]])


@torch.no_grad()
def copier():
    """Head 0 fetches the previous token for the output. Head 1 writes it where nothing reads it.

    Head 2 is idle: it attends evenly, and writes nothing.
    """
    model = pk.transformer(
        echo(), n_ctx=LENGTH, n_layers=1, n_heads=3, d_head=LENGTH, d_model=LENGTH + 3,
        attn_only=True, normalization_type=None,
    )  # fmt: skip
    network, attention = model.network, model.network.layers[0].attn
    for weight in network.parameters():
        weight.zero_()
    network.pos.weight[:, :LENGTH] = torch.eye(LENGTH)
    network.tok_embed.weight[:, TOKEN] = torch.tensor([-1.0, 1.0])
    for head, written in enumerate((WORK, COPY)):
        own = slice(head * LENGTH, (head + 1) * LENGTH)
        attention.q.weight[own, :LENGTH] = 100 * torch.eye(LENGTH).roll(-1, 0)
        attention.k.weight[own, :LENGTH] = torch.eye(LENGTH)
        attention.v.weight[own.start, TOKEN] = attention.o.weight[written, own.start] = 1
    network.head.weight[1, WORK] = np.log(REPEAT / (1 - REPEAT))
    return model
