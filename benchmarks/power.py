"""How often is a belief found where there is one? And what do few rows do to impostors?

python -m benchmarks.power filters|trained|impostors [--cases cases.csv]
"""

import argparse
from itertools import product

import numpy as np
from tqdm import tqdm

import probekit as pk
from benchmarks.calibration import (
    MAX_ROWS,
    PROCESSES,
    cases,
    collected,
    fresh,
    judge,
    show_verdicts,
)
from benchmarks.known_networks import Filter, as_model

NAMES = ("Mess3", "RRXOR", "Wing", "Arch")
SEEDS = 2
NOISES_AND_ROWS = [(noise, MAX_ROWS) for noise in (0.1, 0.3, 1.0, 3.0, 10.0)]
NOISES_AND_ROWS += product((0.1, 3.0), (2000, 1000, 500, 250))
FEW_ROWS = 500

NETWORKS = {"transformer": 3, "gru": 2, "lstm": 2}  # how many seeds of each
STEPS, MAX_ROUNDS = 600, 5
LOW_KL = 0.02  # of the KL of the best constant prediction


def filters():
    plan = list(product(range(SEEDS), NAMES, NOISES_AND_ROWS))
    for seed, name, (noise, max_rows) in tqdm(plan, disable=None):
        model = as_model(Filter(PROCESSES[name][0], noise, np.random.default_rng(seed)))
        about = {"process": name, "seed": seed, "noise": noise, "max_rows": max_rows}
        yield about | judge(model, name, seed, max_rows=max_rows)


def impostors():
    for seed, name in tqdm(list(product(range(SEEDS), NAMES)), disable=None):
        for about, make in cases(name, seed):
            if about["truth"] == "impostor" and about["left_out"] is None:
                yield about | judge(make(), name, seed, max_rows=FEW_ROWS)


def kl_without_context(process, length):
    ideal = process.next_token(process.sample(2000, length, seed=0).tokens).clip(min=1e-300)
    return (ideal * np.log(ideal / ideal.mean(axis=(0, 1)))).sum(axis=-1).mean()


def train_to_low_kl(model, process, length, seed):
    """Trains in rounds. Only the KL says when to stop, never a probe."""
    blind = kl_without_context(process, length)
    for rounds in range(1, MAX_ROUNDS + 1):
        history = pk.train(
            model, process, STEPS, length=length, learning_rate=0.01, checkpoints=1,
            seed=MAX_ROUNDS * seed + rounds, progress=False,
        )  # fmt: skip
        kl = history.kl
        if kl <= LOW_KL * blind:
            break
    return {"steps": rounds * STEPS, "kl": kl, "kl_share": kl / blind}


def trained():
    plan = [(n, family, s) for n in NAMES for family in NETWORKS for s in range(NETWORKS[family])]
    for name, family, seed in tqdm(plan, disable=None):
        process, length, _ = PROCESSES[name]
        model = fresh(family, process, length, seed)
        about = {"process": name, "family": family, "seed": seed}
        yield about | train_to_low_kl(model, process, length, seed) | judge(model, name, seed)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("filters", "trained", "impostors"))
    parser.add_argument("--cases", help="a CSV file for every case's figures")
    arguments = parser.parse_args()
    if arguments.part == "filters":
        table = collected(filters(), arguments.cases)
        show_verdicts("Exact filters", table, "noise", "max_rows")
    elif arguments.part == "impostors":
        show_verdicts(f"With max_rows={FEW_ROWS}", collected(impostors(), arguments.cases), "kind")
    else:
        table = collected(trained(), arguments.cases)
        print(table.to_string(), end="\n\n")
        show_verdicts("At a low KL", table[table["kl_share"] <= LOW_KL], "process", "family")


if __name__ == "__main__":
    main()
