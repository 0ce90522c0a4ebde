"""`intervene`: erase and steer the belief at a site, to see whether the model uses it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from probekit.arrays import Floats
from probekit.errors import ProbekitError, require_choice, require_int
from probekit.models.model import Model
from probekit.probing.edits import N_RANDOM, Experiment, fit_editors
from probekit.probing.effects import Effects
from probekit.probing.intervention_result import InterventionResult, conclude
from probekit.probing.probe import prepared, probe, rows_for
from probekit.probing.study import check_request
from probekit.probing.targets import UNEXPLAINED, unexplained_belief
from probekit.probing.trials import draw_rows, make_trials, other_beliefs
from probekit.processes.process import Process
from probekit.processes.rows import MAX_ROWS, Rows
from probekit.progress import progress_bar

_MAX_TRIAL_VALUES = 2**25  # trials × predictions × the numbers kept for each


def intervene(
    model: Any,
    process: Process,
    site: str | Sequence[str] | None = None,
    *,
    trials: int = 400,
    horizon: int = 4,
    length: int | None = None,
    data: Any = None,
    max_rows: int = MAX_ROWS,
    untrained: Any = None,
    seed: int = 0,
    device: str | None = None,
    progress: bool = True,
) -> InterventionResult:
    """Erase the belief at one position, or steer it to another, and watch the predictions.

    Edits are fitted on the training folds and made on held-out prefixes, each beside 20 random
    ones. Where the next token does not reveal all of the belief, the rest is also edited alone.

    Args:
        model: A probekit model, or a live transformer-lens or Hugging Face one. It is not changed.
        process: Supplies the sequences and the beliefs.
        site: Where to edit: one of `model.editable_sites`, or several, each in turn. By default
            each recurrent state, or else each block's output.
        trials: How many held-out prefixes to edit.
        horizon: For how many tokens after the edit to follow the predictions.
        length: The longest sequence, with the default of `probe`.
        data: Your own sequences to take the prefixes from, in place of the process's.
        max_rows: How many prefixes the edits and the probe are fitted on, at most.
        untrained: Untrained models of your own, as a further control for the probe.
        seed: Sets the folds, the trials and the controls.
        device: Where to run the model; CUDA where present.
        progress: Whether to show a bar.
    """
    check_request(process, "held_out", "prefixes", seed)
    ready = prepared(model, process, device)
    sites = check_edits(ready, process, site, trials, horizon)
    rows = rows_for(ready, process, length, data, max_rows, seed=seed).with_folds(seed)
    targets = _targets(process, rows)
    reading = probe(
        ready, process, target=list(targets), sites=sites, concat=False, length=length, data=data,
        max_rows=max_rows, untrained=untrained, seed=seed, device=device, progress=progress,
    )  # fmt: skip

    rng = np.random.default_rng([seed, 8])
    chosen = draw_rows(rows, trials, rng)
    horizon = min(horizon, rows.length - 1 - int(rows.position[chosen].min()))
    as_they_are = make_trials(process, rows, chosen, None, horizon, rng)
    steered = {}
    for name, values in targets.items():
        wanted = other_beliefs(process, rows, chosen, values if name == UNEXPLAINED else None, rng)
        steered[name] = make_trials(process, rows, chosen, wanted, horizon, rng)

    effects, ranks = {}, {}
    with progress_bar(len(sites) * len(targets), "Editing", progress) as bar:
        for name, editors in fit_editors(ready, rows, sites, targets).items():
            for target in targets:
                experiment = Experiment(ready, rows, name, editors, target, seed)
                outcomes = experiment.erase(as_they_are), experiment.steer(steered[target])
                group, has_controls = rows.group[chosen], experiment.width > 1
                effects[name, target] = Effects(*outcomes, group, has_controls, seed)
                ranks[name, target] = experiment.rank
                bar.update()
    settings = {"trials": trials, "horizon": horizon, "random_edits": N_RANDOM}
    return conclude(process, reading, effects, ranks, settings)


def check_edits(
    model: Model, process: Process, site: str | Sequence[str] | None, trials: int, horizon: int
) -> tuple[str, ...]:
    """The sites to edit, if the request can be met."""
    require_int("horizon", horizon, 1, 256)
    kept = (horizon + 1) * (process.n_outputs + 2 * N_RANDOM) + process.n_states
    require_int("trials", trials, 20, max(20, _MAX_TRIAL_VALUES // kept))
    sites = model.resolve_sites((model.state_sites or None) if site is None else site)
    for name in sites:
        require_choice("site to edit", name, model.editable_sites)
    if model.run(process.sample(1, 2).tokens).logits is None:
        raise ProbekitError(
            f"{model.name} has no logits, so an edit has no prediction to change. Wrap the module "
            "with its output layer, and pass logits=True if that is not recognised."
        )
    return sites


def _targets(process: Process, rows: Rows) -> dict[str, Floats]:
    # A group's model outputs the state itself, so none of it can be held back.
    hidden = unexplained_belief(process, rows) if process.predicts == "next_token" else None
    return {"beliefs": rows.beliefs} | ({} if hidden is None else {UNEXPLAINED: hidden})
