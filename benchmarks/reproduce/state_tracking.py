"""The state-tracking table of Chung, Choi and Kim (2026), at small width and on a step budget.

    python benchmarks/reproduce/state_tracking.py CACHE_FOLDER

Each cell is one model, trained once. Its weights and figures are kept in the folder, so the same
command goes on from where it stopped. The tables are printed as Markdown.
"""

import argparse
import json
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy import stats

import probekit as pk
from probekit.files import write_file
from probekit.models.checkpoints.restore import load_model
from probekit.reporting.record import plain

# Max passing length with one layer and with two, on C2, C6 and S3.
PUBLISHED = {
    "mamba": ("0 / 60", "0 / 60", "0 / 0"),
    "mamba3": ("200 / 300", "100 / 100", "0 / 60"),
    "aussm": ("1000 / 0", "200 / 100", "0 / 0"),
    "simple_aussm": ("300 / 400", "100 / 100", "60 / 100"),
    "negative_mamba": ("1000 / 1000", "100 / 200", "100 / 200"),
    "linear": ("0 / 100", "0 / 60", "0 / 0"),
    "token_gated": ("1000 / 700", "300 / 400", "500 / 1000"),
    "tanh": ("1000 / 1000",) * 3,
    "state_gated": ("1000 / 1000",) * 3,
}
GROUPS, LARGER_GROUPS, DEPTHS = ("C2", "C6", "S3"), ("C2xC4", "A4"), (1, 2)
ON_LARGER_GROUPS = ("tanh", "state_gated", "token_gated", "negative_mamba", "mamba3")
OTHER_LAYERS = ("gru", "lstm", "s4d", "deltanet", "deltaproduct", "pd_ssm")
NONLINEARITIES = ("relu", "max", "min", "groupsort", "layernorm", "sphere")
ONLY_ON_S3 = (*OTHER_LAYERS, *(f"linear+{phi}" for phi in NONLINEARITIES))

WIDTH, BATCH_SIZE = 32, 64
# These hold or build a matrix at each step, which costs several times more, so they get fewer.
MATRIX_STATES = {
    "mamba": 8, "mamba3": 16, "aussm": 4, "simple_aussm": 4, "s4d": 8, "deltanet": 16,
    "deltaproduct": 16, "pd_ssm": 16,
}  # fmt: skip
VECTOR_STEPS, MATRIX_STEPS = 4000, 2000


@dataclass(frozen=True)
class Cell:
    model: str  # a layer, or layer+nonlinearity
    group: str
    n_layers: int
    seed: int = 0
    d_state: int | None = None

    @property
    def name(self) -> str:
        size = f"-N{self.d_state}" if self.d_state else ""
        return f"{self.model}-{self.group}-L{self.n_layers}{size}-seed{self.seed}"


def cells() -> list[Cell]:
    """The paper's table, more affine S3 models for the correlation, then the additions."""
    token_gated = product(DEPTHS, range(1, 5), (32, 64, 128))
    others = [("deltaproduct", 1, 6), ("deltanet", 2, 3), ("negative_mamba", 2, 3)]
    return [
        *(Cell(*cell) for cell in product(PUBLISHED, GROUPS, DEPTHS)),
        *(Cell("token_gated", "S3", *cell) for cell in token_gated),
        *(Cell(m, "S3", depth, seed + 1) for m, depth, seeds in others for seed in range(seeds)),
        *(Cell(*cell) for cell in product(ONLY_ON_S3, ["S3"], DEPTHS)),
        *(Cell(*cell) for cell in product(ON_LARGER_GROUPS, LARGER_GROUPS, DEPTHS)),
    ]


def cached(path: Path, compute) -> dict:
    if not path.exists():
        began = time.process_time()
        record = compute()
        write_file(path, json.dumps(plain(record | {"seconds": time.process_time() - began})))
    return json.loads(path.read_text())


def train(cell: Cell, weights: Path, budget: float) -> dict:
    group = pk.group(cell.group)
    layer, _, phi = cell.model.partition("+")
    d_state = cell.d_state or MATRIX_STATES.get(layer, 128 if cell.group in LARGER_GROUPS else 64)
    model = pk.recurrent(
        group, layer, cell.seed, n_layers=cell.n_layers, d_model=WIDTH, d_state=d_state,
        nonlinearity=phi or None,
    )  # fmt: skip
    steps = MATRIX_STEPS if layer in MATRIX_STATES else VECTOR_STEPS
    rate = 1e-2 if layer in MATRIX_STATES or layer == "negative_mamba" else 5e-3
    try:
        history = pk.train(
            model, group, round(steps * budget), batch_size=BATCH_SIZE, learning_rate=rate,
            schedule="cosine", patience=steps // 40, checkpoints=0, seed=cell.seed, device="cpu",
            progress=False,
        )  # fmt: skip
    except pk.ProbekitError as error:
        if "diverged" not in str(error):
            raise
        return {"affine": model.affine, "learned": False, "reached": None}
    model.save(weights, overwrite=True)
    return {
        "affine": model.affine,
        "learned": history.finished_curriculum,
        "reached": model.training_length,
        "steps": history.table.index[-1],
    }


def track(cell: Cell, weights: Path) -> dict:
    result = pk.track(load_model(weights), pk.group(cell.group), device="cpu", progress=False)
    figures = (
        "max_passing_length", "failure_time", "crossing_time", "moving_crossing_time",
        "frozen_crossing_time", "verdict",
    )  # fmt: skip
    q = result.by_step["q"].get(result.failure_time)
    return {name: getattr(result, name) for name in figures} | {"q_at_failure": q}


def run(cell: Cell, folder: Path, budget: float) -> dict:
    torch.set_num_threads(1)
    weights = folder / f"{cell.name}.safetensors"
    row = cached(folder / f"{cell.name}.train.json", partial(train, cell, weights, budget))
    if row["learned"]:
        tracked = cached(folder / f"{cell.name}.track.json", partial(track, cell, weights))
        row |= tracked | {"seconds": row["seconds"] + tracked["seconds"]}
    return vars(cell) | row


def entry(rows: pd.DataFrame, model: str, group: str) -> str:
    """One layer / two layers. After a 0 comes the length at which training was stuck."""
    chosen = rows[(rows.model == model) & (rows.group == group) & (rows.seed == 0)]
    shown = []
    for row in chosen.sort_values("n_layers").itertuples():
        if row.learned:
            shown.append(f"{row.max_passing_length:.0f}")
        else:
            shown.append("0 (diverged)" if pd.isna(row.reached) else f"0 ({row.reached:.0f})")
    return " / ".join(shown)


def markdown(header: list[str], lines: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in [header, ["---"] * len(header), *lines])


def tables(rows: pd.DataFrame) -> list[str]:
    def beside_published(model: str) -> list[str]:
        pairs = zip((entry(rows, model, group) for group in GROUPS), PUBLISHED[model], strict=True)
        return [figure for pair in pairs for figure in pair]

    def verdicts(model: str) -> str:
        chosen = rows[(rows.model == model) & (rows.group == "S3") & (rows.seed == 0)]
        return " / ".join(chosen.sort_values("n_layers").verdict.fillna("n/a"))

    sources = [f"{group} {source}" for group in GROUPS for source in ("here", "published")]
    larger = [[m, *(entry(rows, m, group) for group in LARGER_GROUPS)] for m in ON_LARGER_GROUPS]
    on_s3 = [[model, entry(rows, model, "S3"), verdicts(model)] for model in ONLY_ON_S3]
    return [
        markdown(["Model", *sources], [[model, *beside_published(model)] for model in PUBLISHED]),
        markdown(["Model", *LARGER_GROUPS], larger),
        markdown(["Model", "S3", "Errors"], on_s3),
    ]


def correlations(rows: pd.DataFrame) -> list[str]:
    affine = rows[rows.affine & (rows.group == "S3")]
    learned = affine[affine.learned]
    lines = []
    for crossing, failure in product(
        ("moving_crossing_time", "crossing_time"), ("max_passing_length", "failure_time")
    ):
        pairs = learned[[crossing, failure]].astype(float).replace(0, np.nan).dropna()
        fit = stats.pearsonr(*np.log(pairs.to_numpy()).T)
        interval = "{:.2f} to {:.2f}".format(*fit.confidence_interval())
        ranks = stats.spearmanr(pairs)[0]  # a few crossings at the second step sway the logs
        figures = [str(len(pairs)), f"{fit[0]:.2f}", interval, f"{ranks:.2f}"]
        lines.append([f"`{crossing}`", f"`{failure}`", *figures])
    families = ", ".join(f"{count} {name}" for name, count in learned.model.value_counts().items())
    counts = (
        f"Of {len(affine)} affine S3 models, {len(affine) - len(learned)} never learned and "
        f"{len(learned)} did ({families}). Of those, {learned.moving_crossing_time.isna().sum()} "
        f"never crossed against moving centroids, {learned.crossing_time.isna().sum()} against "
        f"either kind, and {learned.failure_time.isna().sum()} never failed. The median q at "
        f"failure was {learned.q_at_failure.median():.2f}."
    )
    header = ["Crossing", "Failure", "Models", "r of logs", "95% interval", "r of ranks"]
    return [counts, markdown(header, lines)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cache", type=Path, help="a folder for the weights and figures")
    parser.add_argument("--budget", type=float, default=1.0, help="multiplies the cap on steps")
    parser.add_argument("--workers", type=int, default=2, help="processes, of one thread each")
    options = parser.parse_args()
    work = partial(run, folder=options.cache / f"budget-{options.budget:g}", budget=options.budget)
    with ProcessPoolExecutor(options.workers, multiprocessing.get_context("spawn")) as pool:
        rows = pd.DataFrame(pool.map(work, cells()))
    cost = f"{len(rows)} models took {rows.seconds.sum() / 60:.0f} CPU minutes."
    print(*tables(rows), *correlations(rows), cost, sep="\n\n")


if __name__ == "__main__":
    main()
