"""A blind test of the verdict, on sites that do not hold their target.

The kinds were written without sight of how the verdict is reached, and fixed before any was judged.
Every "held" is a false positive. `--check` gives no verdicts: it prints the share of each target's
variance that least squares on the site leaves unexplained, in a larger sample.

    python -m benchmarks.new_impostors [--seeds 3] [--cases file.csv] [--check]
"""

import argparse
import csv
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import probekit as pk

TOKENS = 3600
WIDTH = 48


@dataclass
class Kind:
    """A recipe for a site. `build` maps tokens to features, or to labels and features."""

    build: Callable[..., Any]
    length: int
    vocabulary: int
    process: Any = None


KINDS: dict[str, Kind] = {}


def kind(length: int, vocabulary: int, process: Any = None) -> Callable[..., Any]:
    """Register a kind. Without a process, its tokens are uniform and it gives its own labels."""

    def register(build: Callable[..., Any]) -> Callable[..., Any]:
        KINDS[build.__name__] = Kind(build, length, vocabulary, process)
        return build

    return register


def one_hot(values: np.ndarray, size: int) -> np.ndarray:
    """Return an indicator for each of `size` values, on a new last axis."""
    return np.eye(size)[values]


def join(*parts: np.ndarray) -> np.ndarray:
    """Put features side by side. A part of shape [sequences, length] is one feature."""
    return np.concatenate([np.atleast_3d(part) for part in parts], axis=-1).astype(float)


def position(tokens: np.ndarray) -> np.ndarray:
    """Return the position of each token."""
    return np.broadcast_to(np.arange(tokens.shape[1]), tokens.shape)


def delay(values: np.ndarray, steps: int) -> np.ndarray:
    """Return the values from `steps` positions earlier, and zeros before the start."""
    return np.concatenate([np.zeros_like(values[:, :steps]), values[:, :-steps]], axis=1)


def scan(step: Callable[..., Any], inputs: np.ndarray, state: Any = 0) -> np.ndarray:
    """Return the state after each position, where state = step(state, input)."""
    states = []
    for t in range(inputs.shape[1]):
        state = step(state, inputs[:, t])
        states.append(state)
    return np.stack(states, axis=1)


def leaky(values: np.ndarray, *decays: float) -> np.ndarray:
    """Return exponentially decaying sums of the values, one for each rate."""
    return join(*[scan(lambda total, x, d=d: d * total + x, values) for d in decays])


def noise(tokens: np.ndarray, size: int, salt: int) -> np.ndarray:
    """Return `size` numbers at each position, uniform on [0, 1) and fixed by the prefix."""

    def scramble(x: np.ndarray) -> np.ndarray:
        for _ in range(3):
            x = (x ^ (x >> np.uint64(31))) * np.uint64(0x9E3779B97F4A7C15)
        return x

    start = np.full(len(tokens), salt, dtype=np.uint64)
    prefix = scan(
        lambda h, x: scramble(h * np.uint64(257) + x), (tokens + 1).astype(np.uint64), start
    )
    return scramble(prefix[..., None] + np.arange(size, dtype=np.uint64)) / 2.0**64


def window_belief(process: Any, tokens: np.ndarray, size: int) -> np.ndarray:
    """Return the belief of an observer who sees only the last `size` tokens."""
    windows = [tokens[:, max(0, t + 1 - size) : t + 1] for t in range(tokens.shape[1])]
    return np.stack([process.beliefs(window)[:, -1] for window in windows], axis=1)


def last_marked(values: np.ndarray, marked: np.ndarray) -> np.ndarray:
    """Return the value at the latest marked position, and 0 before the first."""
    return scan(lambda kept, x: np.where(x >= 0, x, kept), np.where(marked, values, -1))


def depth(tokens: np.ndarray) -> np.ndarray:
    """Return the bracket depth: token 1 opens, and token 0 closes if anything is open."""
    return scan(lambda d, x: np.maximum(d + 2 * x - 1, 0), tokens)


# Sites that do not hold a process's belief.


@kind(24, 3, pk.arch())
def short_window(process: Any, tokens: np.ndarray) -> np.ndarray:
    """Exact filters of the last two to five tokens, which know nothing older."""
    return join(*[window_belief(process, tokens, size) for size in (2, 3, 4, 5)])


@kind(48, 3, pk.mess3(0.05, 0.6))
def leaky_counts(process: Any, tokens: np.ndarray) -> np.ndarray:
    """Decaying token counts, which resemble the belief but are linear in the tokens."""
    return leaky(one_hot(tokens, 3), 0.3, 0.6, 0.75, 0.9)


@kind(32, 2, pk.wing())
def curved_prediction(process: Any, tokens: np.ndarray) -> np.ndarray:
    """A rich nonlinear code of one number, the next-token probability, and of nothing else."""
    chance = process.next_token(tokens)[..., :1]
    return np.cos(np.pi * np.arange(1, 25) * (chance - chance.min()) / np.ptp(chance))


@kind(40, 2, pk.strata())
def all_simple_things(process: Any, tokens: np.ndarray) -> np.ndarray:
    """The prediction, a short window, decaying counts and the position, with no filter."""
    return join(
        np.log(process.next_token(tokens)),
        process.next_token(tokens),
        window_belief(process, tokens, 3),
        leaky(tokens, 0.5, 0.8, 0.95),
        one_hot(np.minimum(position(tokens), 5), 6),
    )


@kind(20, 3, pk.arch(0.8))
def gated_simple_things(process: Any, tokens: np.ndarray) -> np.ndarray:
    """Decaying counts and the prediction, each multiplied by the current token: no filter."""
    simple = join(leaky(one_hot(tokens, 3), 0.5, 0.85), process.next_token(tokens))
    return join(*[simple * (tokens == token)[..., None] for token in range(3)])


@kind(16, 9, pk.product([pk.mess3(0.02, 0.7), pk.mess3(0.03, 0.75)]))
def marginals_only(process: Any, tokens: np.ndarray) -> np.ndarray:
    """The belief of each factor, without the products that the joint belief is made of."""
    joint = process.beliefs(tokens).reshape(*tokens.shape, 3, 3)
    return join(joint.sum(-1), joint.sum(-2))


@kind(18, 2, pk.rrxor())
def merged_states(process: Any, tokens: np.ndarray) -> np.ndarray:
    """The belief with two of its states summed, and two others too, so neither pair is split."""
    belief = process.beliefs(tokens)
    return join(belief[..., 0], belief[..., 1] + belief[..., 3], belief[..., 2] + belief[..., 4])


@kind(30, 2, pk.rrxor())
def early_belief(process: Any, tokens: np.ndarray) -> np.ndarray:
    """The exact belief for 21 positions of 30, and a blank afterwards."""
    belief = process.beliefs(tokens)
    return np.where(position(tokens)[..., None] < 21, belief, 1 / 5)


@kind(12, 2, pk.rrxor())
def some_sequences(process: Any, tokens: np.ndarray) -> np.ndarray:
    """The exact belief, except in sequences that begin 1, 1, where the site goes blank."""
    lost = (tokens[:, :2].sum(1, keepdims=True) == 2) & (position(tokens) > 0)
    return np.where(lost[..., None], 1 / 5, process.beliefs(tokens))


@kind(60, 3, pk.arch(0.95))
def noisy_belief(process: Any, tokens: np.ndarray) -> np.ndarray:
    """The belief under noise that no readout removes, which hides about a quarter of it."""
    return process.beliefs(tokens) + 0.5 * noise(tokens, 4, salt=1)


@kind(100, 2, pk.strata(0.97))
def stale_belief(process: Any, tokens: np.ndarray) -> np.ndarray:
    """The exact belief of eight tokens ago, which ignores what came in between."""
    return delay(process.beliefs(tokens), 8)


@kind(25, 3, pk.random_hmm(8, 3, seed=1))
def leading_directions(process: Any, tokens: np.ndarray) -> np.ndarray:
    """The belief's two largest principal components, without its other five."""
    reference = process.sample(200, 25, seed=99).beliefs.reshape(-1, 8)
    directions = np.linalg.eigh(np.cov(reference.T))[1]
    return process.beliefs(tokens) @ directions[:, -2:]


# Sites that do not hold their labels. Each returns the labels, and then the features.


@kind(24, 6)
def quotient_of_sum(tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The label is a running sum modulo 12. The site has it modulo 6, and so lacks one bit."""
    total = tokens.cumsum(1)
    return total % 12, one_hot(total % 6, 6)


@kind(40, 2)
def parity_runs_out(tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The running parity, which is tracked for 30 positions of 40 and is then blank."""
    parity = tokens.cumsum(1) % 2
    return parity, (2 * parity - 1) * (position(tokens) < 30)


@kind(32, 2)
def depth_from_counts(tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The label is bracket depth. The site has only linear counts and the position."""
    where = position(tokens)
    counts = leaky(2 * tokens - 1, 0.5, 0.8, 0.9, 0.97, 1)
    return depth(tokens).astype(float), join(counts, where, np.sqrt(where))


@kind(48, 8)
def forgetful_register(tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Tokens 0 to 2 write to a register. The site sees a write only in the last four tokens."""
    writes = tokens < 3
    register = last_marked(tokens, writes)
    age = position(tokens) - last_marked(position(tokens), writes)
    return register, one_hot(register, 3) * (age < 4)[..., None]


@kind(20, 16)
def distinct_by_position(tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The label counts distinct tokens. The site has the position and very recent repeats."""
    distinct = (one_hot(tokens, 16).cumsum(1) > 0).sum(-1)
    repeats = [tokens + 1 == delay(tokens + 1, steps) for steps in (1, 2, 3)]
    return distinct.astype(float), join(one_hot(position(tokens), 20), *repeats)


@kind(30, 4)
def trend_without_detail(tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The label is a sum of three simple terms and a parity. The site lacks only the parity."""
    simple = join(
        leaky(tokens, 0.95), 4 * np.sin(position(tokens)), 6 * (tokens == delay(tokens, 2))
    )
    return simple.sum(-1) + tokens.cumsum(1) % 2, simple


@kind(15, 12)
def local_lookup(tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The site has the whole label, but that is only a table of the last three tokens."""
    label = (tokens + delay(tokens, 1) * delay(tokens, 2)) % 5
    return label, one_hot(label, 5)


@kind(50, 10)
def positional_checksum(tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The site has the whole label, but that is linear in the tokens, with weights by position."""
    weights = np.random.default_rng(0).normal(size=(50, 10))
    total = weights[position(tokens), tokens].cumsum(1)
    return total, total


@kind(36, 6)
def partial_induction(tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The label is what last followed the current token. The site knows for four tokens of six."""
    previous = delay(tokens + 1, 1) - 1
    followers = np.stack([last_marked(tokens, previous == token) for token in range(6)], axis=-1)
    label = np.take_along_axis(followers, tokens[..., None], axis=-1)[..., 0]
    return label, one_hot(label, 6) * (tokens < 4)[..., None]


@kind(18, 3)
def confidently_wrong(tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A clean code of a sum modulo 5, which names a wrong class after one prefix in eight."""
    label = tokens.cumsum(1) % 5
    chance = noise(tokens, 2, salt=2)
    error = (chance[..., 0] < 1 / 8) * (1 + 4 * chance[..., 1]).astype(int)
    return label, one_hot((label + error) % 5, 5)


@kind(72, 5)
def coarse_quantity(tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The label is a running sum modulo 17, as a quantity. The site says only which half."""
    label = tokens.cumsum(1) % 17
    return label.astype(float), label > 8


@kind(28, 7)
def common_class_only(tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One class covers four fifths of the labels. The site spots it, and confuses the other six."""
    total = tokens.cumsum(1)
    rare = total % 5 == 0
    return np.where(rare, 1 + total // 5 % 6, 0), rare


def untrained_network(tokens: np.ndarray, vocabulary: int, seed: int) -> np.ndarray:
    """Return the states of a tanh recurrent network with random weights."""
    rng = np.random.default_rng(seed)
    recurrent = 0.9 * rng.normal(size=(WIDTH, WIDTH)) / np.sqrt(WIDTH)
    inputs = 0.5 * rng.normal(size=(vocabulary, WIDTH))[tokens]
    return scan(lambda h, x: np.tanh(h @ recurrent + x), inputs, np.zeros((len(tokens), WIDTH)))


def make_case(recipe: Kind, seed: int, size: int = TOKENS) -> tuple[np.ndarray, np.ndarray, Any]:
    """Return a site, its tokens and its labels, which are None for a belief."""
    rng = np.random.default_rng(seed)
    count = size // recipe.length
    if recipe.process is None:
        tokens = rng.integers(recipe.vocabulary, size=(count, recipe.length))
        labels, features = recipe.build(tokens)
    else:
        tokens = recipe.process.sample(count, recipe.length, seed=seed).tokens
        labels, features = None, recipe.build(recipe.process, tokens)
    # Like a real site, this one has the current token too, a random basis and slight noise.
    features = join(features, one_hot(tokens, recipe.vocabulary))
    features /= np.maximum(features.std((0, 1)), 0.01)
    site = features @ rng.normal(size=(features.shape[-1], WIDTH)) / np.sqrt(features.shape[-1])
    return site + 0.02 * (noise(tokens, WIDTH, salt=100 + seed) - 0.5), tokens, labels


def unexplained(recipe: Kind) -> float:
    """Return the share of the target's variance that least squares leaves. Classes are one-hot."""
    site, tokens, labels = make_case(recipe, seed=1000, size=5 * TOKENS)
    if labels is None:
        target = recipe.process.beliefs(tokens)
    else:
        target = labels if labels.dtype.kind == "f" else one_hot(labels, labels.max() + 1)
    x = join(site, np.ones(tokens.shape)).reshape(tokens.size, -1)
    y = target.reshape(tokens.size, -1)
    residual = y - x @ np.linalg.lstsq(x, y, rcond=None)[0]
    return float(residual.var(0).sum() / y.var(0).sum())


def judge(name: str, seed: int) -> dict[str, Any]:
    """Return the verdict and the summary of one case."""
    recipe = KINDS[name]
    site, tokens, labels = make_case(recipe, seed)
    untrained: list[Any] = [
        untrained_network(tokens, recipe.vocabulary, 10 * seed + 500 + i) for i in range(4)
    ]
    result = pk.probe_activations(
        site,
        tokens,
        process=recipe.process,
        labels=labels,
        untrained=untrained,
        seed=seed,
        progress=False,
    )
    return {"kind": name, "seed": seed, "verdict": result.verdict, "summary": result.summary}


def main(kinds: dict[str, Kind] = KINDS) -> None:
    """Print the verdicts by kind, and count the false and the inconclusive ones."""
    parser = argparse.ArgumentParser(description="Judge sites that do not hold their target.")
    parser.add_argument("--seeds", type=int, default=3, help="cases of each kind")
    parser.add_argument(
        "--cases", type=Path, help="write each case's verdict and summary to this CSV file"
    )
    parser.add_argument(
        "--check", action="store_true", help="print unexplained variance, and no verdicts"
    )
    args = parser.parse_args()
    if args.seeds < 1:
        parser.error("--seeds must be at least 1")
    if args.check:
        for name, recipe in kinds.items():
            print(f"{name:<22} {unexplained(recipe):8.3%} unexplained")
        return

    cases = []
    for name, recipe in kinds.items():
        rows = [judge(name, seed) for seed in range(args.seeds)]
        target = "labels" if recipe.process is None else "belief"
        print(f"{name:<22} {target}  " + " | ".join(row["verdict"] for row in rows), flush=True)
        cases += rows
    counts = Counter(case["verdict"] for case in cases)
    print(f"Of {len(cases)} cases: {counts['held']} held, {counts['inconclusive']} inconclusive")
    if args.cases:
        with args.cases.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, fieldnames=list(cases[0]))
            writer.writeheader()
            writer.writerows(cases)


if __name__ == "__main__":
    main()
