"""`intervene`: erase and steer the belief at a site, to see whether the model uses it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from probekit.analyses.intervene.edits import N_RANDOM, Experiment, fit_editors
from probekit.analyses.intervene.effects import Effects
from probekit.analyses.intervene.result import InterventionResult, conclude
from probekit.analyses.intervene.trials import draw_rows, make_trials, other_beliefs
from probekit.data.rows import MAX_ROWS
from probekit.errors import ProbekitError, require_choice, require_int
from probekit.evidence.dataset import Request, dataset_with_targets, require_process
from probekit.evidence.dry_run import end_of_checks
from probekit.evidence.evaluation import Scorer, evaluate
from probekit.evidence.named_targets import UNEXPLAINED, unexplained_belief
from probekit.evidence.results.assembly import target_result
from probekit.evidence.results.several_targets import targets_result
from probekit.evidence.setup import ready_model, set_up
from probekit.evidence.untrained import UNTRAINED_DRAWS
from probekit.models.model import Model
from probekit.processes.process import Process
from probekit.progress import progress_bar
from probekit.seeds import Draws, generator

_MAX_TRIAL_VALUES = 2**25  # trials × predictions × the numbers kept for each


def intervene(
    model: Any,
    process: Process,
    site: str | Sequence[str] | None = None,
    *,
    sites: str | Sequence[str] | None = None,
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
) -> InterventionResult:
    """Erase the belief at one position, or steer it to another, and watch the predictions.

    Edits are fitted on the training folds and made on held-out prefixes, each beside 20 random
    ones. Where the next token does not reveal all of the belief, the rest is also edited alone.

    Args:
        model: A probekit model, or a live transformer-lens or Hugging Face one. It is not changed.
        process: Supplies the sequences and the beliefs.
        site: Another name for `sites`.
        sites: Where to edit: one of `model.editable_sites`, or several, each in turn. By default
            each recurrent state, or else each block's output.
        trials: How many held-out prefixes to edit.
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
    if site is not None and sites is not None:
        raise ProbekitError("site is another name for sites. Give only sites.")
    request = Request(process=require_process(process), seed=seed)
    ready = ready_model(model, process, device)
    sites = _checked_sites(ready, process, site if sites is None else sites, trials, horizon)
    setup = set_up(
        ready, request, sites=sites, length=length, data=data, max_rows=max_rows,
        untrained=untrained, untrained_draws=untrained_draws, device=device,
    )  # fmt: skip
    setup.require_logits(
        "an edit has no prediction to change. Wrap the module with its output layer, and pass "
        "logits=True if that is not recognised."
    )
    rows = setup.dataset.rows
    # A group's model outputs the state itself, so none of it can be held back.
    has_more = process.predicts == "next_token" and unexplained_belief(process, rows) is not None
    dataset = dataset_with_targets(setup.dataset, ["beliefs", *[UNEXPLAINED] * has_more])
    end_of_checks()
    evaluation = evaluate(Scorer(dataset), setup.source, progress)
    reading = targets_result(
        evaluation, {t.name: target_result(evaluation, t) for t in dataset.targets}
    )

    targets = {target.name: target.values for target in dataset.targets}
    rng = generator(seed, Draws.TRIALS)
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


def _checked_sites(
    model: Model, process: Process, site: str | Sequence[str] | None, trials: int, horizon: int
) -> tuple[str, ...]:
    """The sites to edit, if the request can be met."""
    require_int("horizon", horizon, 1, 256)
    kept = (horizon + 1) * (process.n_outputs + 2 * N_RANDOM) + process.n_states
    require_int("trials", trials, 20, max(20, _MAX_TRIAL_VALUES // kept))
    sites = model.resolve_sites((model.state_sites or None) if site is None else site)
    for name in sites:
        require_choice("site to edit", name, model.editable_sites)
    return sites
