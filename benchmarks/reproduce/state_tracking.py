"""The tables and the plot of docs/reproductions/state-tracking.md, from state_tracking.csv.

    python benchmarks/reproduce/state_tracking.py [SWEEP_FOLDER ...]

It trains nothing. Given the folders of sweeps, it first puts their finished cells in the CSV, in
place of any rows from sweeps of the same name. A sweep that was stopped early can be read too.
"""

import argparse
import json
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy import stats

from probekit.plots.style import GREY, MARKERS, PALETTE, panels

CSV = Path(__file__).with_suffix(".csv")
PLOT = Path(__file__).parents[2] / "docs" / "figures" / "crossing-time.png"
CORRELATED_SWEEP = "crossing-time"
TRAINING_LENGTH = 60
FEWEST_CORRELATED, RESAMPLES = 10, 2000

MODEL_KEYS = ("kind", "nonlinearity", "n_layers", "d_model", "d_state")
TRAIN_KEYS = ("batch_size", "learning_rate", "schedule", "steps")
TRACK_FIGURES = (
    "max_passing_length", "failure_time", "crossing_time_past_training", "moving_crossing_time",
    "crossing_time", "q_at_max_passing_length", "verdict", "return_gain",
)  # fmt: skip
PAPERS_MEASURE = ("crossing_time_past_training", "max_passing_length")
OTHER_MEASURES = [
    ("crossing_time_past_training", "failure_time"),
    ("moving_crossing_time", "max_passing_length"),
    ("moving_crossing_time", "failure_time"),
    ("crossing_time", "max_passing_length"),
    ("crossing_time", "failure_time"),
]


def read_cell(results: Path) -> dict:
    """One run's settings and figures, under the names that its task and its results give them."""
    task = tomllib.loads(results.with_name("task.toml").read_text("utf-8"))
    record = json.loads(results.read_text("utf-8"))
    train, track = record["train"], record["track"]
    last_step = max(train["steps"], key=int)
    # The layer that decides the verdict is the one whose gain is the model's.
    layers = (track["return_words"] or {}).values()
    deciding = next((layer for layer in layers if layer["gain"] == track["return_gain"]), {})
    return {
        "group": task["process"]["name"],
        **{key: task["model"].get(key) for key in MODEL_KEYS},
        **{key: task["train"][key] for key in TRAIN_KEYS},
        "seed": task["seed"],
        "finished_curriculum": train["finished_curriculum"],
        "last_step": int(last_step),
        "length_reached": train["steps"][last_step]["length"],
        **{name: track[name] for name in TRACK_FIGURES},
        **{name: deciding.get(name) for name in ("separation_gain", "relative_gain")},
    }


def store(folder: Path) -> None:
    cells = [read_cell(path) for path in folder.glob("cells/*/results.json")]
    if not cells:
        raise SystemExit(f"{folder} holds no finished cell of a sweep.")
    runs = pd.DataFrame(cells).sort_values(["group", *MODEL_KEYS, "learning_rate", "seed"])
    runs.insert(0, "sweep", folder.resolve().name)
    if CSV.exists():
        stored = pd.read_csv(CSV)
        runs = pd.concat([stored[~stored.sweep.isin(runs.sweep)], runs])
    runs.to_csv(CSV, index=False, float_format="%.6g")


def as_in_the_paper(runs: pd.DataFrame) -> pd.DataFrame:
    """A run that finished the curriculum scores at least its last length, and any other 0."""
    length = runs.max_passing_length.clip(lower=TRAINING_LENGTH).where(runs.finished_curriculum, 0)
    layer = runs.kind + ("+" + runs.nonlinearity.astype("string")).fillna("")
    return runs.assign(max_passing_length=length, layer=layer)


def markdown(header: list[str], lines: list[list]) -> str:
    lines = [header, ["---"] * len(header), *lines]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def correlation(models: pd.DataFrame, measure: tuple[str, str]) -> list:
    """How many models have both figures, r of their logs with two intervals, and r of ranks."""
    logs = np.log(models.set_index("seed")[list(measure)].dropna())
    if len(logs) < FEWEST_CORRELATED or logs.nunique().min() == 1:
        return [len(logs), *["n/a"] * 4]
    fit = stats.pearsonr(*logs.to_numpy().T)
    # Fisher's interval takes the runs to be independent, but runs of one seed share their start.
    by_seed = [runs.to_numpy() for _, runs in logs.groupby("seed")]
    draws = np.random.default_rng(0).integers(len(by_seed), size=(RESAMPLES, len(by_seed)))
    resampled = [np.corrcoef(np.vstack([by_seed[i] for i in draw]).T)[0, 1] for draw in draws]
    intervals = fit.confidence_interval(), np.nanquantile(resampled, [0.025, 0.975])
    spans = [f"{low:.2f} to {high:.2f}" for low, high in intervals]
    return [len(logs), f"{fit.statistic:.2f}", *spans, f"{stats.spearmanr(logs)[0]:.2f}"]


def correlation_tables(models: pd.DataFrame) -> list[str]:
    figures = ["Models", "r of logs", "Fisher's 95%", "95% over seeds", "r of ranks"]
    families = {f"`{kind}`": runs for kind, runs in models.groupby("kind")} | {"Both": models}
    by_family = [
        [
            name,
            *correlation(runs, PAPERS_MEASURE),
            (runs.crossing_time_past_training == TRAINING_LENGTH + 1).sum(),
            f"{runs.q_at_max_passing_length.median():.2f}",
        ]
        for name, runs in families.items()
    ]
    by_measure = [
        [*(f"`{name}`" for name in measure), *correlation(models, measure)]
        for measure in OTHER_MEASURES
    ]
    return [
        markdown(["Family", *figures, "Crossed by 61", "Median q"], by_family),
        markdown(["Crossing", "Failure", *figures], by_measure),
    ]


def crossing_plot(models: pd.DataFrame) -> Figure:
    figure, (ax,) = panels(size=(6.0, 4.0))
    for index, ((kind, rate), runs) in enumerate(models.groupby(["kind", "learning_rate"])):
        ax.scatter(
            *(runs[name] for name in PAPERS_MEASURE), label=f"{kind}, rate {rate:g}",
            color=PALETTE[index], marker=MARKERS[index], alpha=0.6, linewidths=0,
        )  # fmt: skip
    ax.axline((100, 100), (200, 200), color=GREY, linestyle=":", label="Equal")
    ax.set(xscale="log", yscale="log")
    ax.set(xlabel="Crossing time past the training length", ylabel="Max passing length")
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter("{x:g}")
    ax.tick_params(which="both", length=3.5, pad=3.5)
    ax.legend(frameon=False, fontsize="small", loc="upper left")
    return figure


def layer_table(runs: pd.DataFrame) -> str:
    """One layer / two layers. After a 0 comes the longest length that training reached."""

    def entry(run: pd.Series) -> str:
        if run.finished_curriculum:
            return f"{run.max_passing_length} {run.verdict}"
        return f"0 ({run.length_reached})"

    lines = [
        [f"`{layer}`", group, " / ".join(cell.sort_values("n_layers").apply(entry, axis=1))]
        for (group, layer), cell in runs.groupby(["group", "layer"])
    ]
    return markdown(["Layer", "Group", "Max passing length and verdict"], lines)


def gain_table(models: pd.DataFrame) -> str:
    """The range of each gain that the verdict sets a threshold on."""
    gains = ["relative_gain", "separation_gain", "return_gain"]
    lines = [
        [verdict, len(runs), *(f"{runs[g].min():.3g} to {runs[g].max():.3g}" for g in gains)]
        for verdict, runs in models.groupby("verdict")
    ]
    return markdown(["Verdict", "Models", *(f"`{gain}`" for gain in gains)], lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folders", nargs="*", type=Path, help="the folders of sweeps")
    for folder in parser.parse_args().folders:
        store(folder)
    runs = as_in_the_paper(pd.read_csv(CSV))
    is_correlated = runs.sweep == CORRELATED_SWEEP
    correlated = runs[is_correlated & runs.finished_curriculum]
    crossing_plot(correlated).savefig(PLOT, dpi=150)
    counts = runs[is_correlated].groupby("kind").finished_curriculum.agg(["size", "sum"])
    tables = [
        markdown(["Family", "Runs", "Learned"], counts.reset_index().to_numpy().tolist()),
        *correlation_tables(correlated),
        layer_table(runs[~is_correlated]),
        gain_table(runs[runs.finished_curriculum]),
    ]
    print(*tables, sep="\n\n")


if __name__ == "__main__":
    main()
