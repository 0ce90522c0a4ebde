"""The results of small runs keep their released figures, and the names that the manual shows.

Run this file with a released probekit on the path to print what `released_results.json` holds.
"""

import json
import re
import tempfile
import warnings
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest

import probekit as pk

DATA = Path(__file__).with_name("data")
MANUAL = " ".join(page.read_text("utf-8") for page in DATA.parents[1].glob("docs/**/*.md"))
SHOWN = set(re.findall(r"\w+", " ".join(re.findall(r"`[^`\n]+`", MANUAL))))
QUIET = {"progress": False}
MESS3 = pk.mess3()


def transformer():
    return pk.load(DATA / "run-format-1")


def gru(process=MESS3, seed=0):
    return pk.recurrent(process, "gru", d_model=8, d_state=8, seed=seed)


def from_arrays():
    model, tokens = gru(), MESS3.sample(400, 7).tokens
    twins = [model.untrained(seed).activations(tokens) for seed in range(4)]
    return pk.probe_activations(model.activations(tokens), tokens, MESS3, untrained=twins, **QUIET)


def across_a_switch():
    mixture = pk.mixture([pk.mess3(0.05, 0.95), pk.mess3(0.4, 0.4)], switch_rate=0.1)
    return pk.probe_switch(gru(mixture), mixture, length=12, trials=200, max_rows=3000, **QUIET)


RUNS = {
    "probe": lambda: pk.probe(transformer(), MESS3, **QUIET),
    "in_sample": lambda: pk.probe(transformer(), MESS3, protocol="in_sample", **QUIET),
    "targets": lambda: pk.probe(
        gru(pk.rrxor()), pk.rrxor(), length=9, target=["beliefs", "unexplained_belief"], **QUIET
    ),
    "arrays": from_arrays,
    "checkpoints": lambda: pk.probe_checkpoints(DATA / "run-format-1", MESS3, **QUIET),
    "switch": across_a_switch,
    "intervene": lambda: pk.intervene(
        transformer(), MESS3, "blocks.0.hook_resid_post", trials=60, horizon=2, **QUIET
    ),
    "compare": lambda: pk.compare(transformer(), gru(), MESS3, **QUIET),
    "matrix": lambda: pk.compare([transformer(), gru(), gru(seed=1)], MESS3, **QUIET),
    "state_cost": lambda: pk.similarity.state_cost(transformer(), MESS3, n_sequences=200, **QUIET),
    "track": lambda: pk.track(
        pk.exact_tracker(pk.group("C2")), pk.group("C2"), length=100, n_sequences=50, **QUIET
    ),
    "fit_hmm": lambda: pk.fit_hmm(MESS3.sample(60, 30).tokens, 3, method="baum_welch", **QUIET),
    "train": lambda: pk.train(gru(), MESS3, 10, length=6, checkpoints=2, **QUIET),
    "kl_not_similarity": lambda: pk.similarity.kl_not_similarity(rhos=(3, 6)),
    "gap_without_cost": lambda: pk.similarity.gap_without_cost(
        n_states=(2,), log_odds=(8, 16), n_paths=64, **QUIET
    ),
}


@cache
def described(name):
    with warnings.catch_warnings(), tempfile.TemporaryDirectory() as folder:
        warnings.simplefilter("ignore")
        result = RUNS[name]()
        with mock.patch.object(type(result), "plots", dict):  # drawing would take most of the time
            result.save(folder)
        record = json.loads(Path(folder, "results.json").read_text("utf-8"))[result.key]
    names, figures = [f"plot {kind}" for kind in result.plots()], {}
    for attribute in (a for a in dir(result) if not a.startswith("_")):
        value = getattr(result, attribute)
        names.append(f".{attribute}")
        if isinstance(value, pd.DataFrame):
            for column in value:
                names.append(f".{attribute}[{column}]")
                if value[column].dtype.kind in "fib":
                    numbers = value[column].to_numpy(float, na_value=np.nan)[:6]
                    figures[names[-1]] = [float(f"{x:.7g}") for x in numbers]
    for key, part in record.items():
        names.append(f"json {key}")
        if isinstance(part, dict):
            names += [f"json {key}.{inner}" for inner in part if not inner[:1].isdigit()]
    return {"names": names, "figures": figures}


@pytest.fixture(scope="module")
def released():
    return json.loads((DATA / "released_results.json").read_text("utf-8"))


def was_corrected(run, figure):
    """Where a released figure was wrong, or two analyses disagreed on it."""
    if re.search(r"_low|_high|gain|p_value|supported|ngram", figure):
        return True  # the intervals, the tests and the table of n-grams are made otherwise
    if run == "state_cost":
        return True  # its seed gives other sequences
    if run in ("compare", "matrix"):
        # They took one twin of their own, and not the probe's. Their seed gives other shuffles.
        return "untrained" in figure or "shuffled" in figure
    if run == "intervene":
        # Donors now come from the trial's own fold, so a seed gives others. Erasing is as it was.
        return any(word in figure for word in ("steered", "closed", "cases", "gap", "used"))
    if run == "switch":
        return figure.endswith(("_low]", "_high]"))  # it had a bootstrap of its own
    return "beyond_next_token" in figure  # impostors could earn it


def with_tied_directions_pooled(figures):
    """Mess3's two directions have equal variance, so only their mean score is defined."""
    if figures.get(".r2_by_direction[variance_share]") != [0.5, 0.5]:
        return figures
    return {
        name: [np.mean(values)] * 2 if name.startswith(".r2_by_direction") else values
        for name, values in figures.items()
    }


@pytest.mark.parametrize("run", RUNS)
def test_names_and_figures_are_those_released(run, released):
    found = described(run)
    gone = [name for name in released[run]["names"] if name not in found["names"]]
    assert [name for name in gone if re.findall(r"\w+", name)[-1] in SHOWN] == []
    changed = {
        name: (figures, found["figures"][name])
        for name, figures in with_tied_directions_pooled(released[run]["figures"]).items()
        if name in found["figures"]
        and not was_corrected(run, name)
        and found["figures"][name] != pytest.approx(figures, rel=2e-3, abs=2e-5, nan_ok=True)
    }
    assert changed == {}


if __name__ == "__main__":
    lines = (f"{json.dumps(run)}: {json.dumps(described(run))}" for run in RUNS)
    print("{\n" + ",\n".join(lines) + "\n}")
