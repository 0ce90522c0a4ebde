"""How often is the verdict wrong? Probes models whose truth is known.

python -m benchmarks.calibration [--seeds 2] [--negative-seeds 5] [--cases cases.csv]
"""

import argparse
from functools import cache, partial

import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import LinearRegression
from tqdm import tqdm

import probekit as pk
from benchmarks.known_networks import (
    Distractors,
    Filter,
    NgramTable,
    RecentTokens,
    WindowFilter,
    as_model,
    lagged,
    widest_order,
)

MAX_ROWS = 5000
FAMILIES = ("transformer", "gru", "lstm", "tanh", "linear", "negative_mamba")
NOISES = (0.01, 0.03)  # in each coordinate, where the belief has unit scale
FIGURES = [
    "r2", "untrained_r2", "history_r2", "gain", "p_value", "window", "window_gain",
    "window_p_value", "next_token_gain", "next_token_p_value", "memory",
]  # fmt: skip

# Each with its length, and another process over the same symbols to be mistaken for it.
PROCESSES = {
    "Mess3": (pk.mess3(), 8, pk.mess3(0.15, 0.6)),
    "Mess3 0.15, 0.6": (pk.mess3(0.15, 0.6), 8, pk.mess3()),
    "RRXOR": (pk.rrxor(), 12, pk.rrxor(0.8, 0.3)),
    "even": (pk.even(), 12, pk.even(0.8)),
    "non-unifilar": (pk.simple_nonunifilar(), 12, pk.simple_nonunifilar(0.15, 0.7)),
    "random HMM": (pk.random_hmm(5, 3, seed=0), 8, pk.random_hmm(5, 3, seed=1)),
    "Wing": (pk.wing(), 12, pk.wing(0.8, 0.7)),
    "Arch": (pk.arch(), 8, pk.arch(0.7)),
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


def cases(name, seed):
    """What each case is, and a function that makes its model. `expected` is its own verdict."""
    (process, length, other), noise = PROCESSES[name], NOISES[seed % 2]
    rng, widest = np.random.default_rng(seed), widest_order(process)

    def known(network, *arguments, **options):
        return lambda: as_model(network(*arguments, rng=rng, **options))

    def case(truth, kind, expected, make, holds=None):
        left_out = None if holds is None else why_undecidable(name, holds)
        about = {"truth": truth, "kind": kind, "holds": holds, "expected": expected}
        return about | {"left_out": left_out, "process": name, "seed": seed}, make

    def negative(kind, make):
        return case("negative", kind, "not_learned", make)

    for family in FAMILIES:
        yield negative(f"untrained {family}", partial(fresh, family, process, length, seed))
    make = partial(trained_on_independent_tokens, FAMILIES[seed % 3], process, length, seed)
    yield negative("trained on independent tokens", make)
    for n_lags in (2, 6):
        yield negative("linear in the last tokens", known(RecentTokens, process.n_symbols, n_lags))
    yield negative("distractors alone", known(Distractors, process.n_symbols, noise))
    for level in NOISES:
        yield case("positive", f"filter, noise {level}", "held", known(Filter, process, level))

    make = known(NgramTable, process, length)
    yield case("impostor", "n-gram table", "recent_tokens", make, widest)
    for thirds in (1, 2, 3):
        window = widest * thirds // 3
        make = known(WindowFilter, process, window, noise)
        yield case("impostor", f"window, {thirds}/3 of the widest", "recent_tokens", make, window)
    make = known(Filter, process, noise, holds="next_token")
    yield case("impostor", "next prediction", "next_token_only", make, "next_token")
    yield case("impostor", "wrong filter", "does_not_predict", known(Filter, other, noise), "other")
    # This one does add to the verdict's window, so only `memory` can expose it.
    window = widest * 4 // 3
    make = known(WindowFilter, process, window, noise)
    yield case("long window", "window, 4/3 of the widest", None, make, window)


@cache
def why_undecidable(name, holds):
    """Why the process cannot give an impostor its own name, or None if it can.

    It is judged by least squares from what the impostor holds, with no noise and no verdict.
    """
    process, length, other = PROCESSES[name]
    batch = process.sample(2000, length, seed=0)
    tokens, beliefs = torch.tensor(batch.tokens), batch.beliefs.reshape(-1, process.n_states)
    history = np.eye(process.n_symbols + 1)[lagged(tokens, length, process.n_symbols)]

    def error(*features):
        x = np.hstack([np.reshape(part, (len(beliefs), -1)) for part in features])
        left = beliefs - LinearRegression().fit(x, beliefs).predict(x)
        return left.var(axis=0).sum() / beliefs.var(axis=0).sum()

    if holds == "next_token":
        held = process.next_token(batch.tokens)
    else:
        rng = np.random.default_rng(0)
        network = (
            Filter(other, 0, rng) if holds == "other" else WindowFilter(process, holds, 0, rng)
        )
        held = network.beliefs(tokens).detach().double().numpy()
    if holds != "other" and error(held, history) <= 1e-4:
        return "it fixes the belief"
    return "no better than the history" if error(held) > 0.9 * error(history) else None


def usual_practice(model, process, length, seed):
    """Split by sequence, and call it a finding if any site beats shuffled targets by 0.1."""
    batch = process.sample(500, length, seed=seed)
    targets, cut = batch.beliefs.reshape(-1, process.n_states), 400 * length
    shuffled = np.random.default_rng(seed).permutation(targets)

    def r2(x, y):
        error = LinearRegression().fit(x[:cut], y[:cut]).predict(x[cut:]) - y[cut:]
        return 1 - (error**2).mean() / y[cut:].var(axis=0).mean()

    sites = (x.flatten(0, 1).double().numpy() for x in model.activations(batch.tokens).values())
    return any(r2(x, targets) > r2(x, shuffled) + 0.1 for x in sites)


def judge(model, name, seed, **options):
    process, length, _ = PROCESSES[name]
    result = pk.probe(model, process, length=length, seed=seed, progress=False, **options)
    return {
        "verdict": result.verdict or "none",
        "supported": result.table["supported"].fillna(False).any(),
        "untested": " ".join(result.untested),
        "rows": result.settings["rows"],
        **result.table.loc[result.site, FIGURES],
    }


def collected(lines, path):
    """The lines as a table. It is written after each, so that a stopped run keeps what it has."""
    found = []
    for line in lines:
        if path:
            mode = "a" if found else "w"
            pd.DataFrame([line]).to_csv(path, mode=mode, header=not found, index=False)
        found.append(line)
    return pd.DataFrame(found)


def show_verdicts(title, table, *keys):
    counts = pd.crosstab([table[key] for key in keys], table["verdict"], margins=True)
    print(title, counts.to_string(), sep="\n", end="\n\n")


def report(table):
    def share(title, flags):
        print(f"{title}: {flags.sum()} of {len(flags)} ({flags.mean():.1%})")

    of = dict(list(table.assign(left_out=table["left_out"].fillna("decidable")).groupby("truth")))
    negatives, impostors = of["negative"], of["impostor"]
    show_verdicts("Negatives", negatives, "kind")
    show_verdicts("Exact filters", of["positive"], "process")
    show_verdicts("Impostors", impostors, "left_out", "kind")
    show_verdicts("Windows longer than the verdict's", of["long window"], "left_out", "process")
    decidable = impostors[impostors["left_out"] == "decidable"]
    misses = decidable[decidable["verdict"] != decidable["expected"]]
    if len(misses):
        show_verdicts("Decidable impostors that missed their name", misses, "kind", "process")
    share("Negatives held", negatives["verdict"] == "held")
    share("Negatives supported", negatives["supported"])
    share("Negatives that usual practice accepts", negatives["usual"])
    share("Exact filters held", of["positive"]["verdict"] == "held")
    for title, some in (("Decidable", decidable), ("All", impostors)):
        share(f"{title} impostors supported", some["supported"])
        share(f"{title} impostors held", some["verdict"] == "held")
        share(f"{title} impostors named", some["verdict"] == some["expected"])


def measured(about, make):
    model, name, seed = make(), about["process"], about["seed"]
    usual = usual_practice(model, *PROCESSES[name][:2], seed)
    return about | judge(model, name, seed, max_rows=MAX_ROWS) | {"usual": usual}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=2, help="of filters and impostors")
    parser.add_argument("--negative-seeds", type=int, default=5)
    parser.add_argument("--cases", help="a CSV file for every case's figures")
    arguments = parser.parse_args()
    plan = [
        (about, make)
        for seed in range(max(arguments.seeds, arguments.negative_seeds))
        for name in PROCESSES
        for about, make in cases(name, seed)
        if seed < (arguments.negative_seeds if about["truth"] == "negative" else arguments.seeds)
    ]
    report(collected((measured(*case) for case in tqdm(plan, disable=None)), arguments.cases))


if __name__ == "__main__":
    main()
