"""Whether `intervene` finds the right words for networks whose use of the belief is known.

    python -m benchmarks.known_uses

Each network runs a process's exact filter, and shows the result at a site among other features.
"""

from itertools import product

import numpy as np
import torch
from torch import nn

import probekit as pk

PROCESSES = {"Mess3": pk.mess3, "RRXOR": pk.rrxor, "Wing": pk.wing}
# What each network does, how it is built, and what the column `use` should say.
NETWORKS = {
    "carries it and predicts from it": ({"carries": True, "predicts": True}, "used"),
    "only carries it": ({"carries": True}, "used"),
    "carries it in four copies": ({"carries": True, "predicts": True, "copies": 4}, "used"),
    "only predicts from it": ({"predicts": True}, "next_token_part"),
    "predicts from four copies": ({"predicts": True, "copies": 4}, "next_token_part"),
    "holds only its prediction": ({"predicts": True, "whole": False}, "next_token_part"),
    "holds it unused": ({}, "not_shown"),
    "holds it unused, and reads the rest": ({"distraction": 0.3}, "not_shown"),
}
_OTHERS = 8


class Filter(nn.Module):
    """The exact filter, which shows its belief at `site` among eight unrelated features.

    Args:
        carries: Whether the next step takes the belief from the site.
        predicts: Whether the output does.
        copies: How many sites there are. The network reads their mean.
        whole: False shows only the next-token probabilities.
        distraction: How much of the unrelated features the output takes from the site.
        floor: The least probability that it gives.
    """

    def __init__(
        self, process, *, carries=False, predicts=False, copies=1, whole=True, distraction=0.0,
        floor=1e-12,
    ):  # fmt: skip
        super().__init__()
        self.carries, self.predicts, self.whole = carries, predicts, whole
        self.distraction, self.floor = distraction, floor
        self.transitions = nn.Parameter(torch.tensor(process.transitions))
        self.initial = nn.Parameter(torch.tensor(process.initial))
        rng = np.random.default_rng(0)
        width = (process.n_states if whole else process.n_symbols) + _OTHERS
        self.rotation = torch.tensor(np.linalg.qr(rng.normal(size=(width, width)))[0])
        self.other = torch.tensor(rng.normal(size=(process.n_symbols, _OTHERS)))
        self.site = nn.Identity()
        self.copies = nn.ModuleList(nn.Identity() for _ in range(copies - 1))

    def forward(self, ids):
        belief, outputs = self.initial.expand(len(ids), -1), []
        other, emission = belief.new_zeros(len(ids), _OTHERS), self.transitions.sum(-1).T
        for token in ids.T:
            belief = torch.einsum("ni,nij->nj", belief, self.transitions[token]).clamp(min=1e-15)
            belief = belief / belief.sum(-1, keepdim=True)
            other = torch.sin(3 * other.roll(1, -1) + self.other[token])
            held = belief if self.whole else belief @ emission
            written = torch.cat([held, 0.3 * other], -1) @ self.rotation
            shown = torch.stack([site(written) for site in (self.site, *self.copies)]).mean(0)
            read, rest = (shown @ self.rotation.T).split([held.shape[1], _OTHERS], dim=1)
            source = read if self.predicts else held
            chances = source @ emission if self.whole else source
            noise = self.distraction * rest[:, : chances.shape[1]]
            outputs.append(chances.clamp(min=self.floor).log() + noise)
            belief = read if self.carries else belief
        return torch.stack(outputs, 1)


def known_network(process, **options):
    module = Filter(process, **options)
    return pk.wrap(module, sites=["site"], context=10, time_first=False, logits=True)


def main():
    print("| Process | The network | Window | Words | Closed | Donor |\n|---|---|--:|---|--:|--:|")
    right = []
    for name, does, window in product(PROCESSES, NETWORKS, (1, 6)):
        process, (options, expected) = PROCESSES[name](), NETWORKS[does]
        result = pk.intervene(
            known_network(process, **options), process, length=10, window=window, max_rows=3000,
            untrained_draws=2, progress=False,
        )  # fmt: skip
        line = result.table.iloc[0]
        right.append(str(line["use"]) == expected)
        words = line["use"] if right[-1] else f"**{line['use']}**, not {expected}"
        shares = f"{line['closed']:.2f} | {line['donor_closed']:.2f}"
        print(f"| {name} | {does} | {window} | {words} | {shares} |", flush=True)
    print(f"\n{sum(right)} of {len(right)} are right.")


if __name__ == "__main__":
    main()
