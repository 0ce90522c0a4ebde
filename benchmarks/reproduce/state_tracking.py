"""The state-tracking table of Chung, Choi and Kim (2026), at small width and on a CPU budget.

    python benchmarks/reproduce/state_tracking.py CACHE_FOLDER --minutes 120

It trains every cell once, then more S3 models for the correlation, then each cell that the paper
learns again with other settings and seeds. Each run's figures are kept in the folder, so the same
command goes on from where it stopped, and `--minutes 0` only prints the tables, as Markdown.
"""

import argparse
import json
import math
import sys
import time
from collections.abc import Iterator
from itertools import compress, product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy import stats

import probekit as pk
from probekit.files import write_file
from probekit.reporting.record import plain

GROUPS, DEPTHS, LONGEST = ("C2", "C6", "S3"), (1, 2), 1000
# Max passing length on each group, with one layer and with two.
PUBLISHED = {
    "tanh": (1000,) * 6,
    "state_gated": (1000,) * 6,
    "token_gated": (1000, 700, 300, 400, 500, 1000),
    "linear": (0, 100, 0, 60, 0, 0),
    "negative_mamba": (1000, 1000, 100, 200, 100, 200),
    "simple_aussm": (300, 400, 100, 100, 60, 100),
    "aussm": (1000, 0, 200, 100, 0, 0),
    "mamba3": (200, 300, 100, 100, 0, 60),
    "mamba": (0, 60, 0, 60, 0, 0),
}
CELLS = list(product(PUBLISHED, GROUPS, DEPTHS))
LEARNED_IN_PAPER = set(compress(CELLS, np.ravel(list(PUBLISHED.values()))))
CORRELATED = ("token_gated", "negative_mamba")  # the families of the paper's correlation, on S3

EPOCH_STEPS, PASS_ACCURACY, LAST_LENGTH = 40, 0.95, 60
FEWEST_STALL_EPOCHS, STALL_SHARE = 15, 0.9
SCORED_SEQUENCES, FEWEST_CORRELATED = 500, 10
ROUNDS, MORE_ON_S3 = 12, 39


class Setting(NamedTuple):
    d_model: int
    d_state: int | None
    batch_size: int
    learning_rate: float
    schedule: str
    epochs: int


DENSE = [
    Setting(64, None, 32, 1e-3, "constant", 100),
    Setting(64, None, 32, 3e-4, "constant", 100),
    Setting(64, None, 32, 3e-3, "cosine", 40),
    Setting(32, None, 32, 1e-3, "constant", 100),
    Setting(48, None, 32, 1e-3, "cosine", 40),
    Setting(32, None, 32, 3e-3, "constant", 100),
]
UNITARY = [Setting(32, 4, 32, 5e-3, "cosine", 60), Setting(48, 4, 32, 5e-3, "cosine", 200)]
# Round k of a cell has seed k, and takes its layer's settings in turn.
SETTINGS = {
    **dict.fromkeys(["tanh", "state_gated", "token_gated"], DENSE),
    "linear": [
        Setting(64, None, 32, 3e-3, "cosine", 80),
        Setting(128, None, 32, 1e-3, "cosine", 200),
    ],
    "negative_mamba": [
        Setting(128, 32, 32, 3e-3, "cosine", 300),
        Setting(128, 64, 32, 5e-3, "cosine", 300),
    ],
    "simple_aussm": UNITARY,
    "aussm": UNITARY,
    "mamba3": [Setting(32, 16, 32, 1e-2, "cosine", 60), Setting(32, 16, 32, 5e-3, "cosine", 200)],
    "mamba": [Setting(32, 8, 32, 5e-3, "cosine", 50), Setting(32, 8, 32, 5e-3, "cosine", 150)],
}
RELATIVE_COST = {"token_gated": 1}  # of a run; 4 for the other layers


class Run(NamedTuple):
    layer: str
    group: str
    n_layers: int
    seed: int

    @property
    def setting(self) -> Setting:
        return SETTINGS[self.layer][self.seed % len(SETTINGS[self.layer])]

    @property
    def name(self) -> str:
        return "-".join(map(str, [*self, *self.setting]))


def plan() -> Iterator[Run]:
    first = [Run(*cell, 0) for cell in CELLS]
    more = [Run("token_gated", "S3", 1, seed) for seed in range(1, MORE_ON_S3)]
    later = [Run(*cell, seed) for seed in range(1, ROUNDS) for cell in CELLS]
    later = [run for run in later if run[:3] in LEARNED_IN_PAPER]
    later.sort(key=lambda run: (run.seed + 1) * RELATIVE_COST.get(run.layer, 4))
    return iter(dict.fromkeys([*first, *more, *later]))


def is_worth_running(run: Run, rows: list[dict]) -> bool:
    """Not if the cell has reached the longest length, or has twice failed to pass length 4."""
    if run.layer in CORRELATED and run.group == "S3":
        return True
    earlier = [row for row in rows if (row["layer"], row["group"], row["n_layers"]) == run[:3]]
    hopeless = len(earlier) >= 2 and all(row["reached"] <= 4 for row in earlier)
    return not hopeless and all(row["max_passing_length"] < LONGEST for row in earlier)


class StalledError(Exception):
    """The test error at one length has not fallen by a tenth for a long while."""


def stop_when_stalled(tests: list[dict], row: dict, patience: int) -> None:
    if "test_accuracy" not in row:
        return
    tests.append(row)
    errors = [1 - test["test_accuracy"] for test in tests if test["length"] == row["length"]]
    if len(errors) <= patience or min(errors) <= 1 - PASS_ACCURACY:
        return
    if min(errors[-patience:]) > STALL_SHARE * min(errors[:-patience]):
        raise StalledError


def train_and_track(run: Run) -> dict:
    group, setting, tests = pk.group(run.group), run.setting, []
    model = pk.recurrent(
        group, run.layer, run.seed, n_layers=run.n_layers, d_model=setting.d_model,
        d_state=setting.d_state,
    )  # fmt: skip
    quietly = {"seed": run.seed, "device": "cpu", "progress": False}
    patience = max(FEWEST_STALL_EPOCHS, setting.epochs // 7)
    try:
        history = pk.train(
            model, group, setting.epochs * EPOCH_STEPS, epoch_steps=EPOCH_STEPS, beta2=0.999,
            batch_size=setting.batch_size, learning_rate=setting.learning_rate,
            schedule=setting.schedule, checkpoints=0,
            callback=lambda row: stop_when_stalled(tests, row, patience), **quietly,
        )  # fmt: skip
        end = "learned" if history.finished_curriculum else "out of epochs"
    except StalledError:
        end = "stalled"
    except pk.ProbekitError as error:
        if "diverged" not in str(error):
            raise
        end = "diverged"
    row = {"end": end, "epochs": len(tests), "reached": tests[-1]["length"] if tests else 0}
    row |= {"affine": model.affine, "accuracy": [test["test_accuracy"] for test in tests]}
    if end != "learned":
        return row | {"max_passing_length": 0}

    result = pk.track(model, group, n_sequences=SCORED_SEQUENCES, **quietly)
    figures = (
        "max_passing_length", "failure_time", "crossing_time", "moving_crossing_time",
        "crossing_time_past_training", "verdict", "return_gain",
    )  # fmt: skip
    row |= {name: getattr(result, name) for name in figures}
    row["max_passing_length"] = max(result.max_passing_length, LAST_LENGTH)  # as in the paper
    row["q_at_max_passing"] = result.by_step["q"].get(row["max_passing_length"])
    return row | {"return_words": result.return_words}


def sweep(folder: Path, minutes: float) -> pd.DataFrame:
    """Every run that the folder holds, after adding runs until they have cost `minutes` in all."""
    rows: list[dict] = []
    for run in plan():
        path = folder / f"{run.name}.json"
        if not path.exists():
            spent = sum(row["seconds"] for row in rows) / 60
            if spent >= minutes or not is_worth_running(run, rows):
                continue
            began = time.process_time()
            row = train_and_track(run) | {"seconds": time.process_time() - began}
            write_file(path, json.dumps(plain(row)))
            outcome = [row[key] for key in ("end", "epochs", "reached", "max_passing_length")]
            print(run.name, *outcome, f"{row['seconds']:.0f} s", file=sys.stderr)
        rows.append(run._asdict() | json.loads(path.read_text()))
    return pd.DataFrame(rows)


def markdown(header: list[str], lines: list[list]) -> str:
    lines = [header, ["---"] * len(header), *lines]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def best_of_each_cell(rows: pd.DataFrame) -> pd.DataFrame:
    cells = rows.groupby(["layer", "group", "n_layers"]).agg(
        best=("max_passing_length", "max"), reached=("reached", "max"), runs=("seed", "size")
    )
    cells = cells.reindex(pd.MultiIndex.from_tuples(CELLS), fill_value=0)
    return cells.assign(published=np.ravel(list(PUBLISHED.values())))


def main_table(cells: pd.DataFrame) -> str:
    """One layer / two layers. After a 0 comes the longest length that training reached."""
    here = cells.best.astype(str).where(cells.best > 0, "0 (" + cells.reached.astype(str) + ")")
    columns = {"here": here.where(cells.runs > 0, "not run"), "published": cells.published}

    def entry(layer: str, group: str, source: str) -> str:
        return " / ".join(str(columns[source][layer, group, n]) for n in DEPTHS)

    places = list(product(GROUPS, columns))
    lines = [[f"`{layer}`", *(entry(layer, *place) for place in places)] for layer in PUBLISHED]
    return markdown(["Layer", *map(" ".join, places)], lines)


def agreement(cells: pd.DataFrame) -> str:
    nonzero, zero = cells[cells.published > 0], cells[cells.published == 0]
    close = (nonzero.best / nonzero.published).between(0.5, 2)
    return (
        f"Of {len(nonzero)} cells that finish the curriculum in the paper, "
        f"{(nonzero.best > 0).sum()} finish here and {close.sum()} are within a factor of two. "
        f"Of the other {len(zero)}, {(zero.best > 0).sum()} finish here. "
        f"A cell has {cells.runs.min()} to {cells.runs.max()} runs."
    )


def correlations(learned: pd.DataFrame) -> list[str]:
    models = learned[learned.layer.isin(CORRELATED) & (learned.group == "S3")]
    lines = []
    for crossing, failure in product(
        ("crossing_time_past_training", "moving_crossing_time", "crossing_time"),
        ("max_passing_length", "failure_time"),
    ):
        pairs = models[[crossing, failure]].astype(float).dropna()
        if len(pairs) >= FEWEST_CORRELATED:
            fit = stats.pearsonr(*np.log(pairs.to_numpy()).T)
            interval = "{:.2f} to {:.2f}".format(*fit.confidence_interval())
            figures = [len(pairs), f"{fit[0]:.2f}", interval, f"{stats.spearmanr(pairs)[0]:.2f}"]
            lines.append([f"`{crossing}`", f"`{failure}`", *figures])
    families = ", ".join(f"{n} {layer}" for layer, n in models.layer.value_counts().items())
    return [
        f"{len(models)} S3 models of the paper's families learned ({families}). The median q at "
        f"their max passing length is {models.q_at_max_passing.astype(float).median():.2f}.",
        markdown(
            ["Crossing", "Failure", "Models", "r of logs", "95% interval", "r of ranks"], lines
        ),
    ]


def verdicts(learned: pd.DataFrame) -> str:
    kinds, lines = ("corrects", "carries", "amplifies"), []
    for layer, models in learned.groupby("layer", sort=False):
        counts = [(models.verdict == kind).sum() for kind in kinds]
        affine = "yes" if models.affine.all() else "no"
        lines.append([f"`{layer}`", affine, *counts, models.verdict.isna().sum()])
    return markdown(["Layer", "Affine", *(kind.capitalize() for kind in kinds), "None"], lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cache", type=Path, help="a folder for each run's figures")
    parser.add_argument("--minutes", type=float, default=math.inf, help="of CPU, over all calls")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # decayed states would otherwise slow the arithmetic
    rows = sweep(options.cache, options.minutes)
    if rows.empty:
        sys.exit(f"{options.cache} holds no runs yet.")
    cells, learned = best_of_each_cell(rows), rows[rows.end == "learned"]
    ends = ", ".join(f"{count} {end}" for end, count in rows.end.value_counts().items())
    cost = f"{len(rows)} runs ({ends}) took {rows.seconds.sum() / 60:.0f} CPU minutes."
    parts = main_table(cells), agreement(cells), *correlations(learned), verdicts(learned), cost
    print(*parts, sep="\n\n")


if __name__ == "__main__":
    main()
