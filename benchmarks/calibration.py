"""How often is the verdict wrong? Probes models whose truth is known.

python -m benchmarks.calibration [beliefs] [labels] [--seeds 5] [--cases cases.csv]
"""

import argparse
from functools import cache, partial

import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import LinearRegression
from sklearn.tree import DecisionTreeRegressor
from tqdm import tqdm

import probekit as pk
from benchmarks import known_labels
from benchmarks.known_networks import (
    Distractors,
    Filter,
    NgramTable,
    RecentTokens,
    WindowFilter,
    as_model,
    widest_order,
)

MAX_ROWS = 5000
FAMILIES = ("transformer", "gru", "lstm", "tanh", "linear", "negative_mamba")
NOISES = (0.01, 0.03)  # in each coordinate, where the belief has unit scale
FIGURES = [
    "r2", "untrained_r2", "history_r2", "gain", "p_value", "window", "window_gain",
    "window_p_value", "history_gain", "next_token_gain", "next_token_p_value", "memory",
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
    """Yield each case's description, with its `expected` verdict, and a maker of its model."""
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
        yield case("exact filter", f"filter, noise {level}", "held", known(Filter, process, level))

    make = known(NgramTable, process, length)
    yield case("impostor", "n-gram table", "recent_tokens", make, widest)
    for window in (widest * 2 // 3, widest, widest + 1, widest + 2):
        make = known(WindowFilter, process, window, noise)
        yield case("impostor", f"window, {window - widest:+} tokens", "recent_tokens", make, window)
    for kind, holds in (("next prediction", "next_token"), ("bent next prediction", "bent")):
        make = known(Filter, process, noise, holds=holds)
        yield case("impostor", kind, "next_token_only", make, "next_token")
    yield case("impostor", "wrong filter", "does_not_predict", known(Filter, other, noise))
    make = known(Filter, process, noise, holds="first_state")
    yield case("part", "the chance of one state", "partial", make, "first_state")


@cache
def why_undecidable(name, holds):
    """Say why what a network holds is as good as the belief on this process, or return None.

    It is judged from what is held, with no noise and no verdict.
    """
    process, length, _ = PROCESSES[name]
    batch = process.sample(2000, length, seed=0)
    beliefs = batch.beliefs.reshape(-1, process.n_states)
    readouts = [LinearRegression()]
    if holds == "next_token":
        held = process.next_token(batch.tokens)
        readouts.append(DecisionTreeRegressor(random_state=0))  # for any function of it
    elif holds == "first_state":
        held = batch.beliefs[..., :1]
    else:
        network = WindowFilter(process, holds, 0, np.random.default_rng(0))
        held = network.beliefs(torch.tensor(batch.tokens)).detach()
    x = np.reshape(np.asarray(held, float), (len(beliefs), -1)).round(9)
    fits = (readout.fit(x[::2], beliefs[::2]) for readout in readouts)
    error = min(((beliefs[1::2] - fit.predict(x[1::2])) ** 2).mean() for fit in fits)
    return "it fixes the belief" if error <= 1e-4 * beliefs.var(axis=0).mean() else None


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
    return figures(pk.probe(model, process, length=length, seed=seed, progress=False, **options))


def figures(result):
    return {
        "verdict": result.verdict or "none",
        "supported": result.table["supported"].fillna(False).any(),
        "untested": " ".join(result.untested),
        "rows": result.settings["rows"],
        **result.table.loc[result.site, FIGURES],
    }


def collected(lines, path):
    """Return the lines as a table. Each is written at once, so that a stopped run keeps it."""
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

    left_out, table = table[table["left_out"].notna()], table[table["left_out"].isna()]
    table = table.assign(of=np.where(table["process"] == "labels", "labels", "beliefs"))
    show_verdicts("Every case that can be decided", table, "of", "truth", "kind")
    show_verdicts("By truth", table, "of", "truth")
    if len(left_out):
        show_verdicts("What is held fixes the belief", left_out, "kind")
    wrong = table[table["truth"].isin(["negative", "impostor", "part"])]
    share("Negatives, impostors and parts that are held", wrong["verdict"] == "held")
    share("... that are inconclusive", wrong["verdict"] == "inconclusive")
    for truth, some in table.groupby("truth"):
        share(f"Given their own verdict, {truth}", some["verdict"] == some["expected"])
    if "usual" in table:
        share("Negatives that usual practice accepts", table["usual"].dropna().astype(bool))
    verdicts = table.groupby(["process", "kind"])["verdict"].agg(set)
    fails = verdicts.map(lambda found: bool(found - {"held", "partial", "inconclusive"}))
    share("Held on one seed and a failure on another", fails & verdicts.map({"held"}.issubset))


def beliefs(seed):
    for name in PROCESSES:
        for about, make in cases(name, seed):
            model = make()
            if about["truth"] == "negative":
                about["usual"] = usual_practice(model, *PROCESSES[name][:2], seed)
            yield {"usual": None} | about | judge(model, name, seed, max_rows=MAX_ROWS)


def labels(seed):
    for truth, kind, expected, label, holds in known_labels.CASES:
        about = {"truth": truth, "kind": kind, "holds": None, "expected": expected}
        about |= {"left_out": None, "process": "labels", "seed": seed}
        yield {"usual": None} | about | figures(known_labels.probe_labels(label, holds, seed))


def main():
    parts = {"beliefs": beliefs, "labels": labels}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--cases", help="a CSV file for every case's figures")
    arguments = parser.parse_args()
    lines = (
        line
        for seed in range(arguments.seeds)
        for name in arguments.parts
        for line in parts[name](seed)
    )
    report(collected(tqdm(lines, disable=None), arguments.cases))


if __name__ == "__main__":
    main()
