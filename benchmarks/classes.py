"""A probe for ten classes with every control, against scikit-learn on the same five arrays.

`python -m benchmarks.classes` gives the share of 100 negative cases that are `supported`.
"""

import warnings

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegressionCV
from sklearn.model_selection import PredefinedSplit

import probekit as pk
from probekit.data.folds import deal

N_CLASSES, LENGTH, VOCABULARY = 10, 100, 50_000


def labelled_text(n_sequences, rng):
    """Tokens by Zipf's law. A tenth of them set the label, which then stays until the next."""
    shape, chances = (n_sequences, LENGTH), 1 / np.arange(1, VOCABULARY - N_CLASSES + 1)
    tokens = N_CLASSES + rng.choice(len(chances), shape, p=chances / chances.sum())
    sets_label = rng.random(shape) < 0.1
    sets_label[:, 1] = True
    tokens[sets_label] = rng.integers(N_CLASSES, size=sets_label.sum())
    tokens[:, 0] = N_CLASSES + np.arange(n_sequences)  # so that no prefix is shared
    latest = np.maximum.accumulate(sets_label * np.arange(LENGTH), axis=1)
    return tokens, np.take_along_axis(tokens, latest, axis=1) % N_CLASSES


def activations(tokens, labels, width, strength, rng):
    """A random recurrent network, plus `strength` of the label. Variances fall as 1 / rank."""
    seen, numbers = np.unique(tokens, return_inverse=True)
    x = rng.standard_normal((len(seen), width), np.float32)[numbers.reshape(tokens.shape)]
    for t in range(1, LENGTH):
        x[:, t] = np.tanh(x[:, t] + np.roll(x[:, t - 1], 1, axis=1))
    x += strength * rng.standard_normal((N_CLASSES, width), np.float32)[labels]
    turn = np.linalg.qr(rng.normal(size=(width, width)))[0]
    scales = np.arange(1, width + 1) ** -0.5
    return x @ (turn * (scales / np.sqrt(np.mean(scales**2)))[:, None]).astype(np.float32)


def classes(rows=50_000, width=768):
    rng = np.random.default_rng(0)
    tokens, labels = labelled_text(rows // LENGTH, rng)
    model, *untrained = (activations(tokens, labels, width, s, rng) for s in (0.1, 0, 0, 0, 0))
    groups = np.arange(len(tokens))
    folds = PredefinedSplit(deal(groups, seed=0).repeat(LENGTH))
    entropy, our_losses = -np.log(np.bincount(labels.ravel()) / rows)[labels].mean(), []

    def ours():
        line = pk.probe_activations(
            model, tokens, labels=labels, groups=groups, untrained=untrained, progress=False
        ).table.iloc[0]
        our_losses[:] = line["log_loss"], (1 - line["untrained_r2"]) * entropy

    def least_loss(x):
        with warnings.catch_warnings(action="ignore"):  # it stops at 100 steps, and says so
            search = LogisticRegressionCV(cv=folds, scoring="neg_log_loss")
            search.fit(x.reshape(-1, width), labels.ravel())
        return -next(iter(search.scores_.values())).mean(axis=0).max()

    def peer():
        own, *others = map(least_loss, (model, *untrained))
        # Speed must not come from stopping early. The peer is too slow to run again for this check.
        np.testing.assert_array_less(our_losses, 1.02 * np.array([own, np.mean(others)]))

    return ours, peer


def negative_case(seed):
    """The model is one more random network, and the label is one of four kinds."""
    rng, n, length = np.random.default_rng(seed), 40, 10
    tokens, group = rng.integers(30, size=(n, length)), np.arange(n)[:, None].repeat(length, axis=1)
    kind = ("group", "noise", "token", "previous token")[seed % 4]
    labels = {
        "group": rng.integers(3, size=n)[group],
        "noise": rng.integers(3, size=(n, length)),
        "token": tokens % 3,
        "previous token": np.pad(tokens, ((0, 0), (1, 0)))[:, :-1] % 3,
    }[kind]

    def network():
        if kind == "group":
            return rng.normal(size=(n, 16))[group] + rng.normal(size=(n, length, 16)) / 20
        x = rng.normal(size=(30, 16))[tokens]
        return np.tanh(x + np.pad(x, ((0, 0), (1, 0), (0, 0)))[:, :-1, ::-1])

    # Half go without tokens, so that only the untrained networks stand in the way.
    given = None if kind == "group" or seed % 8 < 4 else tokens
    result = pk.probe_activations(
        network(), given, labels=labels, groups=np.arange(n), progress=False,
        untrained=[network() for _ in range(4)],
    )  # fmt: skip
    return {"kind": kind, **result.table.iloc[0][["supported", "accuracy", "majority_accuracy"]]}


if __name__ == "__main__":
    cases = pd.DataFrame(map(negative_case, range(100))).fillna({"supported": False})
    print(cases.astype({"supported": bool}).groupby("kind").mean())
