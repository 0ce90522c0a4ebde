"""`intervene`: erase and steer a target at a site, to see whether the model uses it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from probekit.analyses.intervene.donors import Donors, choose_donors
from probekit.analyses.intervene.edits import N_RANDOM, Experiment, fit_editors
from probekit.analyses.intervene.effects import Effects
from probekit.analyses.intervene.places import (
    EditedTarget,
    Windows,
    checked_positions,
    edited_target,
    probed_dataset,
)
from probekit.analyses.intervene.result import InterventionResult, conclude
from probekit.analyses.intervene.trials import Trials, model_trials, observer_trials
from probekit.arrays import Ints
from probekit.data.folds import TRAIN_ONLY
from probekit.data.rows import MAX_ROWS, Rows
from probekit.errors import require_choice, require_int
from probekit.evidence.dataset import Dataset, Request, dataset_with_targets
from probekit.evidence.evaluation import Scorer, evaluate
from probekit.evidence.named_targets import UNEXPLAINED, unexplained_belief
from probekit.evidence.results.assembly import target_result
from probekit.evidence.results.several_targets import targets_result
from probekit.evidence.setup import Setup, make_dataset, ready_model, set_up
from probekit.evidence.targets import ClassesSpec
from probekit.evidence.untrained import UNTRAINED_DRAWS
from probekit.models.model import Model
from probekit.plans import Plan, planned
from probekit.processes.process import Process
from probekit.progress import progress_bar
from probekit.seeds import Draws, generator

_MAX_TRIAL_VALUES = 2**25  # trials × the numbers kept for each


@planned
def intervene(
    model: Any,
    process: Process | None = None,
    sites: str | Sequence[str] | None = None,
    *,
    target: str | list[str] | Any = "beliefs",
    labels: Any = None,
    classes: ClassesSpec = None,
    groups: Any = None,
    mask: Any = None,
    positions: int | Sequence[int] | None = None,
    window: int = 1,
    trials: int = 400,
    horizon: int = 4,
    length: int | None = None,
    data: Any = None,
    max_rows: int = MAX_ROWS,
    untrained: Any = None,
    untrained_draws: int = UNTRAINED_DRAWS,
    seed: int = 0,
    device: str | None = None,
    progress: bool = True,
) -> Plan[InterventionResult]:
    """Erase a belief or a label, or steer it to another prefix's, and watch the predictions.

    Edits are fitted on the training folds and made on held-out prefixes, each beside 20 random
    ones. Where the next token does not reveal all of the belief, the rest is also edited alone.

    Args:
        model: A probekit model, or a live transformer-lens or Hugging Face one. It is not changed.
        process: Supplies the sequences, the beliefs and the ideal predictions. Without one, pass
            `data`; the unedited model's predictions then stand in for the ideal ones.
        sites: Where to edit: one of `model.editable_sites`, or several, each in turn. By default
            each recurrent state, or else each block's output.
        target: What to edit, as in `probe`. It is edited only where it is not NaN.
        labels: One for each token of `data`, as in `probe`. A gap is not edited.
        classes: Which targets are classes, as in `probe`. They are edited as one-hot vectors.
        groups: A name for each sequence of `data`. A group is held out whole.
        mask: True at the positions of `data` that may be edited.
        positions: Each trial edits at one of these, counted from 0. By default, at any.
        window: How many positions a trial edits: its own, and those just before it.
        trials: How many prefixes to edit.
        horizon: For how many tokens after the edit to follow the predictions.
        length: The longest sequence, with the default of `probe`.
        data: Your own sequences to take the prefixes from, in place of the process's.
        max_rows: How many prefixes the edits and the probe are fitted on, at most.
        untrained: Untrained models of your own, as a further control for the probe.
        untrained_draws: How many untrained networks to make for the probe, of each kind.
        seed: Sets the folds, the trials and the controls.
        device: Where to run the model; CUDA where present.
        progress: Whether to show a bar.
    """
    request = Request(
        process=process, target=target, labels=labels, classes=classes, groups=groups, mask=mask,
        seed=seed, is_scored=False,
    )  # fmt: skip
    require_int("horizon", horizon, 1, 256)
    require_int("trials", trials, 20)
    ready = ready_model(model, process, device).by_prefix()  # an edit acts on what follows it
    sites = _checked_sites(ready, sites)
    dataset = _with_unexplained_part(make_dataset(ready, request, length, data, max_rows))
    rows = dataset.rows
    positions = checked_positions(positions, rows.length)
    windows = Windows(dataset, require_int("window", window, 1, rows.length))
    targets = [edited_target(own, dataset, positions, window) for own in dataset.targets]
    setup = set_up(
        ready, probed_dataset(dataset, targets), sites=sites, untrained=untrained,
        untrained_draws=untrained_draws, device=device,
    )  # fmt: skip
    setup.require_logits(
        "an edit has no prediction to change. Wrap the module with its output layer, and pass "
        "logits=True if that is not recognised."
    )
    n_outputs = ready.logits(rows.prefix(0)).shape[-1]
    widest = max(own.values.shape[1] for own in targets)
    kept = (horizon + 1) * (n_outputs + 2 * N_RANDOM) + window * widest
    require_int("trials", trials, 20, max(20, _MAX_TRIAL_VALUES // kept))
    return Plan(
        _run, setup, dataset, targets, windows, positions=positions, window=window, trials=trials,
        horizon=horizon, n_outputs=n_outputs, progress=progress,
    )  # fmt: skip


def _run(
    setup: Setup,
    dataset: Dataset,
    targets: Sequence[EditedTarget],
    windows: Windows,
    *,
    positions: Sequence[int] | None,
    window: int,
    trials: int,
    horizon: int,
    n_outputs: int,
    progress: bool,
) -> InterventionResult:
    """Probe the targets, then edit each at each site. `setup` has only those that can be probed."""
    ready, sites = setup.model, setup.sites
    rows, process, seed = dataset.rows, dataset.process, dataset.seed
    reading = None
    if probed := setup.dataset.targets:
        evaluation = evaluate(Scorer(setup.dataset), setup.source, progress)
        reading = targets_result(evaluation, {t.name: target_result(evaluation, t) for t in probed})
    drawn, horizon = _draw_trials(ready, dataset, targets, windows, trials, horizon, n_outputs)
    effects = {}
    with progress_bar(len(sites) * len(targets), "Editing", progress) as bar:
        for (name, edited), editors in fit_editors(ready, rows, sites, targets).items():
            own = drawn[edited]
            experiment = Experiment(ready, rows, name, editors, own.target.fold, seed)
            chosen = own.as_they_are.rows
            effects[name, edited] = Effects(
                experiment.erase(own.as_they_are, windows.ending_at(chosen, own.target) >= 0),
                experiment.steer(own.steered, own.donors.moves),
                experiment.rank, rows.position[chosen], _groups(rows, own.target, chosen),
                has_controls=experiment.width > 1, seed=seed,
            )  # fmt: skip
            bar.update()

    settings = {
        "model": ready.name, "process": process and process.name, "length": rows.length,
        "rows": len(rows), "seed": seed,
        **{k: v for k, v in (reading.settings if reading else {}).items() if k != "ngram_order"},
        "target": list(drawn), "trials": trials, "horizon": horizon, "random_edits": N_RANDOM,
        "window": window, "positions": positions,
        "reference": "unedited model" if process is None else "ideal observer",
    }  # fmt: skip
    notes = [*_in_sample_notes(rows, drawn), *ready.assumptions, *dataset.doubts, *rows.notes]
    return conclude(dataset, reading, effects, settings, notes)


def _checked_sites(model: Model, site: str | Sequence[str] | None) -> tuple[str, ...]:
    sites = model.resolve_sites((model.state_sites or None) if site is None else site)
    for name in sites:
        require_choice("site to edit", name, model.editable_sites)
    return sites


def _with_unexplained_part(dataset: Dataset) -> Dataset:
    """The default target brings along the part of it that the next token does not reveal."""
    request, process = dataset.request, dataset.process
    is_default = isinstance(request.target, str) and list(request.specs) == ["beliefs"]
    # A group's model outputs the state itself, so none of it can be held back.
    if process is None or not is_default or process.predicts != "next_token":
        return dataset
    has_more = unexplained_belief(process, dataset.rows) is not None
    return dataset_with_targets(dataset, ["beliefs", UNEXPLAINED]) if has_more else dataset


@dataclass(frozen=True, eq=False)
class _TargetTrials:
    """The trials of one target, which are the same at every site."""

    target: EditedTarget
    as_they_are: Trials
    donors: Donors
    steered: Trials


def _draw_trials(
    model: Model,
    dataset: Dataset,
    targets: Sequence[EditedTarget],
    windows: Windows,
    count: int,
    horizon: int,
    n_outputs: int,
) -> tuple[dict[str, _TargetTrials], int]:
    """Draw each target's trials, and return them with the horizon that they leave room for."""
    rows, process, rng = dataset.rows, dataset.process, generator(dataset.seed, Draws.TRIALS)
    # Targets that are edited at the same rows share their prefixes.
    allowed = {target.editable.tobytes(): target.editable for target in targets}
    drawn = {key: rows.draw(editable, count, rng) for key, editable in allowed.items()}
    earliest = min(int(rows.position[chosen].min()) for chosen in drawn.values())
    horizon = min(horizon, rows.length - 1 - earliest)

    def make(chosen: Ints, donors: Donors | None) -> Trials:
        if process is None:
            return model_trials(model, rows, chosen, donors, horizon, n_outputs)
        return observer_trials(process, rows, chosen, donors, horizon, rng)

    as_they_are, found = {key: make(chosen, None) for key, chosen in drawn.items()}, {}
    for target in targets:
        own = as_they_are[target.editable.tobytes()]
        donors = choose_donors(process, target, windows, own.rows, rng)
        found[target.name] = _TargetTrials(target, own, donors, make(own.rows, donors))
    return found, horizon


def _groups(rows: Rows, target: EditedTarget, chosen: Ints) -> Ints:
    """Each trial's held-out group. A prefix that is not held out is a group of its own."""
    group = rows.group[chosen]
    numbers: dict[bytes, int] = {}
    for trial in np.flatnonzero(target.fold[chosen] == TRAIN_ONLY):
        prefix = rows.prefix(chosen[trial]).tobytes()
        group[trial] = rows.n_groups + numbers.setdefault(prefix, len(numbers))
    return group


def _in_sample_notes(rows: Rows, drawn: dict[str, _TargetTrials]) -> list[str]:
    early: set[int] = set()
    for own in drawn.values():
        chosen = own.as_they_are.rows
        early |= set(rows.position[chosen[own.target.fold[chosen] == TRAIN_ONLY]].tolist())
    if not early:
        return []
    listed = ", ".join(map(str, sorted(early)[:8])) + ", ..." * (len(early) > 8)
    return [
        f"Too few prefixes differ at position{'s' * (len(early) > 1)} {listed} to hold any out. "
        "The edits there were fitted on the prefixes that they were made on, and the probe does "
        "not score them."
    ]
