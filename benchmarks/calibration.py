"""How often is the verdict wrong? Probes models whose truth is known.

python -m benchmarks.calibration [--seeds 4] [--cases cases.csv]
"""

import argparse
from functools import partial

import numpy as np
import pandas as pd
from sklearn.linear_model import LinearRegression
from tqdm import tqdm

import probekit as pk
from benchmarks.known_networks import Filter, NgramTable, RecentTokens

MAX_ROWS = 5000
FAMILIES = ("transformer", "gru", "lstm", "tanh", "linear", "negative_mamba")
NOISES = (0.01, 0.03)  # in each coordinate, where the belief has unit scale
WARNINGS = {"n-gram": "n-gram table", "next token": "Next-token probabilities", "KL": "far from"}


def processes():
    """Each with its length, and another process over the same symbols to be mistaken for it."""
    return {
        "Mess3 0.05, 0.85": (pk.mess3(), 8, pk.mess3(0.15, 0.6)),
        "Mess3 0.15, 0.6": (pk.mess3(0.15, 0.6), 8, pk.mess3()),
        "RRXOR": (pk.rrxor(), 12, pk.rrxor(0.8, 0.3)),
        "even": (pk.even(), 12, pk.even(0.8)),
        "non-unifilar": (pk.simple_nonunifilar(), 12, pk.simple_nonunifilar(0.15, 0.7)),
        "random HMM": (pk.random_hmm(5, 3, seed=0), 8, pk.random_hmm(5, 3, seed=1)),
    }


def fresh(family, process, length, seed):
    if family == "transformer":
        return pk.transformer(process, seed=seed, n_ctx=length, n_layers=2, d_model=32, d_mlp=128)
    return pk.recurrent(process, family, seed=seed, d_model=32)


def trained_on_independent_tokens(family, process, length, seed):
    model = fresh(family, process, length, seed)
    coin = pk.HMM(np.full((process.n_symbols, 1, 1), 1 / process.n_symbols))
    pk.train(model, coin, 100, length=length, targets="sampled", seed=seed, progress=False)
    return model


def cases(process, length, other, seed):
    """(truth, kind, a function that makes the model)"""
    rng = np.random.default_rng(seed)

    def wrapped(site, network, *arguments, **options):
        build = partial(network, *arguments, rng=rng, **options)
        return lambda: pk.wrap(build(), sites=[site], logits=network is Filter)

    for family in FAMILIES:
        yield "negative", "untrained network", partial(fresh, family, process, length, seed)
    family = FAMILIES[seed % 3]
    make = partial(trained_on_independent_tokens, family, process, length, seed)
    yield "negative", "trained on independent tokens", make
    for n_lags in (2, 6):
        make = wrapped("hidden", RecentTokens, process.n_symbols, n_lags)
        yield "negative", "linear in the last tokens", make
    for noise in NOISES:
        yield "positive", "hidden exact filter", wrapped("hiding.hidden", Filter, process, noise)
    make = wrapped("hiding.hidden", Filter, process, NOISES[0], holds="next_token")
    yield "impostor", "next-token probabilities", make
    yield "impostor", "n-gram table", wrapped("hidden", NgramTable, process, length)
    yield "impostor", "wrong filter", wrapped("hiding.hidden", Filter, other, NOISES[0])


def usual_practice(model, process, length, seed):
    """Split by sequence, and call it a finding if any site beats shuffled targets by 0.1."""
    batch = process.sample(500, length, seed=seed)
    targets, cut = batch.beliefs.reshape(-1, process.n_states), 400 * length
    shuffled = np.random.default_rng(seed).permutation(targets)

    def r2(x, y):
        error = LinearRegression().fit(x[:cut], y[:cut]).predict(x[cut:]) - y[cut:]
        return 1 - (error**2).mean() / y[cut:].var(axis=0).mean()

    sites = [x.flatten(0, 1).double().numpy() for x in model.activations(batch.tokens).values()]
    return any(r2(x, targets) > r2(x, shuffled) + 0.1 for x in sites)


def judge(model, process, length, seed):
    result = pk.probe(model, process, length=length, max_rows=MAX_ROWS, seed=seed, progress=False)
    verdicts, line = result.table["supported"], result.table.loc[result.site]
    return {
        "decided": verdicts.notna().any(),
        "supported": verdicts.fillna(False).any(),
        "usual": usual_practice(model, process, length, seed),
        "cannot show": "cannot show whether" in result.summary,
        **{name: any(text in w for w in result.warnings) for name, text in WARNINGS.items()},
        **line[["r2", "untrained_r2", "history_r2", "gain", "p_value"]],
    }


def report(table):
    decided = table[table["decided"]]
    counts = {"cases": ("decided", "size"), "supported": ("supported", "sum")}
    counts["usual practice"] = ("usual", "sum")
    print(f"{len(table) - len(decided)} of {len(table)} cases had no verdict, and are left out.\n")
    for keys in (["truth"], ["truth", "kind"], ["truth", "process"]):
        print(decided.groupby(keys).agg(**counts), end="\n\n")
    fooling = decided[decided["supported"] & (decided["truth"] == "impostor")]
    signs = fooling[[*WARNINGS, "cannot show"]]
    signs = signs.assign(unflagged=~signs.any(axis=1), supported=True)
    print("What the report said of the impostors that were supported:")
    print(signs.groupby(fooling["kind"]).sum().to_string())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--cases", help="a CSV file for every case's figures")
    arguments = parser.parse_args()
    plan = [
        (name, process, length, seed, *case)
        for name, (process, length, other) in processes().items()
        for seed in range(arguments.seeds)
        for case in cases(process, length, other, seed)
    ]
    table = pd.DataFrame(
        {"truth": truth, "kind": kind, "process": name, "seed": seed}
        | judge(make(), process, length, seed)
        for name, process, length, seed, truth, kind, make in tqdm(plan, disable=None)
    )
    if arguments.cases:
        table.to_csv(arguments.cases, index=False)
    report(table)


if __name__ == "__main__":
    main()
