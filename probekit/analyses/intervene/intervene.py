"""`intervene`: erase and steer a target at a site, to see whether the model uses it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from probekit.analyses.intervene.codes import MemorySample, fit_sites
from probekit.analyses.intervene.edits import Design, Experiment, pass_cost
from probekit.analyses.intervene.result import (
    InterventionResult,
    SteeringResult,
    Tables,
    steering_result,
)
from probekit.analyses.intervene.trials import (
    EditedTarget,
    Windows,
    checked_positions,
    choose_donors,
    edited_target,
    make_trials,
    probed_dataset,
    trial_groups,
)
from probekit.arrays import Floats, Ints, to_numpy
from probekit.data.folds import TRAIN_ONLY
from probekit.data.rows import MAX_ROWS, MIN_SEQUENCES
from probekit.errors import ProbekitError, require_choice, require_int, require_number, unknown
from probekit.evidence.dataset import Dataset, Request, dataset_with_targets
from probekit.evidence.evaluation import Scorer, evaluate
from probekit.evidence.named_targets import UNEXPLAINED, unexplained_belief
from probekit.evidence.probe_results.assembly import target_result
from probekit.evidence.probe_results.several_targets import TargetsResult, targets_result
from probekit.evidence.row_choice import make_dataset
from probekit.evidence.setup import Setup, ready_model, set_up
from probekit.evidence.sources import DEFAULT_MEMORY_GB
from probekit.evidence.steering import aimed_value
from probekit.evidence.targets import ClassesSpec
from probekit.evidence.untrained import UNTRAINED_DRAWS
from probekit.models.memory import Reader
from probekit.models.model import LARGE_HEAD, Model
from probekit.models.resuming import CACHE, STATE
from probekit.plans import Plan, planned
from probekit.processes.process import Process
from probekit.progress import progress_bar
from probekit.seeds import Draws, generator

_LEAST_TRIALS = 20
_STRENGTHS = (0.0, 0.5, 1.0, 1.5, 2.0)


@planned
def intervene(
    model: Any,
    process: Process | None = None,
    site: str | Sequence[str] | None = None,
    *,
    target: str | list[str] | Any = "beliefs",
    texts: Any = None,
    labels: Any = None,
    classes: ClassesSpec = None,
    groups: Any = None,
    mask: Any = None,
    positions: int | Sequence[int] | None = None,
    window: int = 1,
    to: str | bool | int | float | Sequence[float] | None = None,
    strengths: Sequence[float] | None = None,
    metric: int | Sequence[int] | Callable[[Any], Any] | None = None,
    trials: int | None = None,
    random_edits: int | None = None,
    horizon: int = 4,
    length: int | None = None,
    data: Any = None,
    max_rows: int | None = None,
    untrained: Any = None,
    untrained_draws: int = UNTRAINED_DRAWS,
    max_memory_gb: float | None = None,
    seed: int = 0,
    device: str | None = None,
    progress: bool = True,
) -> Plan[Any]:
    """Erase a belief or a label, or steer it to another value, and watch the predictions.

    Edits are fitted on the training folds and made on held-out prefixes, beside their controls.
    Each prefix is steered to the value of a donor, which is another prefix, and the result is an
    `InterventionResult`. With `to`, it is a `SteeringResult`. Some defaults are smaller for a large
    model: one with ten million parameters or a thousand outputs.

    Args:
        model: A probekit model, or a live transformer-lens or Hugging Face one. It is not changed.
        process: Supplies the sequences, the beliefs and the ideal predictions. Without one, pass
            `texts` or `data`; the unedited model's predictions then stand in for the ideal ones.
        site: Where to edit: one of `model.editable_sites`, a transformer's "cache" or
            "blocks.N.cache", or a recurrent model's whole "state". Each of a list is edited in
            turn. By default each recurrent state or else each block's output, and without `to`
            the whole cache or state too.
        target: What to edit, as in `probe`. It is edited only where it is not NaN. The default
            also edits, alone, any part of the belief that the next token does not reveal.
        texts: Strings or lists of words, as in `probe`.
        labels: One for each text, word or token, as in `probe`. A text or word is edited at its
            last token, and a gap is not edited.
        classes: Which targets are classes, as in `probe`. They are edited as one-hot vectors.
        groups: A name for each text or sequence. A group is held out whole.
        mask: True where a label may be edited.
        positions: Each trial edits at one of these, counted from 0. By default, at any.
        window: How many positions a trial edits: its own, and those just before it. A cache is
            always edited at every position of the prefix.
        to: A class, a value or a state's name to steer every prefix to, in place of donors.
        strengths: With `to`, the shares of the way there to go. By default 0, 0.5, 1, 1.5 and 2.
        metric: With `to`, what to measure: a token, for its probability; two, for the difference
            of their logits; or a function from logits [n, outputs] to numbers [n]. By default, the
            KL from the unedited prediction.
        trials: How many prefixes to edit: 400, or 100 for a large model.
        random_edits: How many random controls each edit has: 20, or 5 for a large model.
        horizon: For how many tokens after the edit to follow the predictions, without `to`.
        length: The longest sequence, with the default of `probe`.
        data: Your own sequences to take the prefixes from, in place of the process's.
        max_rows: How many prefixes the edits and the probe are fitted on, at most: 100,000, or
            10,000 for a large model.
        untrained: Untrained models of your own, as a further control for the probe.
        untrained_draws: How many untrained networks to make for the probe, of each kind.
        max_memory_gb: The budget for all but the model itself: 2 by default. A quarter of it holds
            the caches that a cache's edits are fitted on.
        seed: Sets the folds, the trials and the controls.
        device: Where to run the model; CUDA where present.
        progress: Whether to show a bar.
    """
    request = Request(
        process=process, target=target, labels=labels, classes=classes, groups=groups, mask=mask,
        seed=seed, texts=texts, pool="last", is_scored=False, is_by_prefix=True,
    )  # fmt: skip
    require_int("horizon", horizon, 1, 256)
    budget = DEFAULT_MEMORY_GB if max_memory_gb is None else max_memory_gb
    room = require_number("max_memory_gb", budget) * 2**30 / 4
    ready = ready_model(model, process, device).by_prefix()  # an edit acts on what follows it
    if not ready.has_logits:
        raise ProbekitError(
            f"{ready.name} has no logits, so an edit has no prediction to change. Wrap the module "
            "with its output layer, and pass logits=True if that is not recognised."
        )
    is_large = ready.is_large or (ready.n_outputs or 0) >= LARGE_HEAD
    if max_rows is None:
        max_rows = MAX_ROWS // 10 if is_large else MAX_ROWS
    if random_edits is None:
        random_edits = 5 if is_large else 20
    reader = Reader(ready)

    dataset = make_dataset(ready, request, length, data, max_rows)
    dataset = _with_unexplained_part(dataset) if to is None else dataset
    positions = checked_positions(positions, dataset.rows.length)
    windows = Windows(dataset, require_int("window", window, 1, dataset.rows.length))
    targets = [edited_target(own, dataset, positions, window) for own in dataset.targets]
    names = _checked_sites(reader, site, with_memory=to is None and _go_on(dataset, targets))
    aim = _checked_aim(ready, dataset, to, strengths, metric)
    ordinary = [name for name in names if name not in reader.memory_sites]
    setup = set_up(
        ready, probed_dataset(dataset, targets if ordinary else []),
        sites=ordinary or ready.default_sites[0], untrained=untrained,
        untrained_draws=untrained_draws, max_memory_gb=max_memory_gb, device=device,
    )  # fmt: skip

    job = _Job(
        setup=setup, dataset=dataset, reader=reader, sites=names, targets=targets, windows=windows,
        positions=positions, trials=100 if is_large else 400, horizon=horizon,
        n_random=require_int("random_edits", random_edits, 1, 1000), room=room, progress=progress,
    )  # fmt: skip
    job = _within_memory(job, trials, are_sites_named=site is not None)
    if aim is None:
        return Plan(_towards_donors, job)
    return Plan(_towards_value, replace(job, targets=[_elsewhere(targets[0], aim)]), aim)


@dataclass(frozen=True, eq=False, kw_only=True)
class _Job:
    """A checked request.

    Attributes:
        setup: Has the sites that are not memories, and the targets that can be probed there.
        room: A quarter of the memory budget, in bytes. The sampled memories take one, a pass over
            the network another, and the figures of the trials a third.
        notes: What was left out.
    """

    setup: Setup
    dataset: Dataset
    reader: Reader
    sites: Sequence[str]
    targets: Sequence[EditedTarget]
    windows: Windows
    positions: Sequence[int] | None
    trials: int
    horizon: int
    n_random: int
    room: float
    progress: bool
    notes: Sequence[str] = ()

    @property
    def memory(self) -> list[str]:
        """The sites that are memories, with the whole one first."""
        return [site for site in self.reader.memory_sites if site in self.sites]

    @property
    def editable(self) -> Ints:
        """The positions at which a trial may be made."""
        anywhere = np.any([target.editable for target in self.targets], axis=0)
        return np.unique(self.dataset.rows.position[anywhere])


@dataclass(frozen=True, eq=False)
class _Aim:
    """What `to`, `strengths` and `metric` ask for. `settings` has them as a report gives them."""

    value: Floats
    metric: Callable[[torch.Tensor], Floats] | None
    settings: dict[str, Any]


def _go_on(dataset: Dataset, targets: Sequence[EditedTarget]) -> bool:
    """Return whether any token follows an edit. None does after a label on a whole text."""
    rows = dataset.rows
    lengths = np.diff(rows.offsets)[rows.sequence] if dataset.process is None else rows.length
    return any((target.editable & (rows.position + 1 < lengths)).any() for target in targets)


def _checked_sites(reader: Reader, sites: Any, with_memory: bool) -> list[str]:
    model = reader.model
    if sites is None:
        return [*(model.state_sites or model.default_sites), *reader.memory_sites[:with_memory]]
    names = list(dict.fromkeys(map(model.site_named, [sites] if isinstance(sites, str) else sites)))
    for name in names:
        if name in model.sites:
            require_choice("site to edit", name, model.editable_sites)
        elif name not in reader.memory_sites:
            raise _unknown_site(reader, name)
    return names or list(model.resolve_sites([]))  # which refuses an empty list


def _unknown_site(reader: Reader, name: str) -> ProbekitError:
    model = reader.model
    if reader.site != CACHE and str(name).rpartition(".")[2] == CACHE:
        cure = f"Edit its {STATE!r}" if reader.site else f"Edit a site such as {model.sites[-1]!r}"
        return ProbekitError(
            f"{model.name} has no cache of keys and values that probekit can edit, so {name!r} is "
            "not a site. Only causal transformers that are built in, loaded, or from "
            f"transformer-lens or Hugging Face have one. {cure}."
        )
    return unknown("site", name, [*reader.memory_sites, *model.editable_sites, *model.components])


def _with_unexplained_part(dataset: Dataset) -> Dataset:
    """Add to the default target the part of it that the next token does not reveal."""
    request, process = dataset.request, dataset.process
    is_default = isinstance(request.target, str) and list(request.specs) == ["beliefs"]
    # A group's model outputs the state itself, so none of it can be held back.
    if process is None or not is_default or process.predicts != "next_token":
        return dataset
    has_more = unexplained_belief(process, dataset.rows) is not None
    return dataset_with_targets(dataset, ["beliefs", UNEXPLAINED]) if has_more else dataset


def _checked_aim(
    model: Model, dataset: Dataset, to: Any, strengths: Any, metric: Any
) -> _Aim | None:
    if to is None:
        if strengths is not None or metric is not None:
            raise ProbekitError(
                "strengths and metric are for steering to one value. Name it as to=."
            )
        return None
    target, *others = dataset.targets
    if others:
        raise ProbekitError(
            f"to= steers one target, and there are {len(dataset.targets)}. Pass only that one."
        )
    listed = np.ravel(np.array(_STRENGTHS if strengths is None else strengths, object))
    sizes = sorted({require_number("Each strength", size, -1e6, 1e6) for size in listed})
    if not any(sizes):
        raise ProbekitError("strengths needs one that is not 0, such as [0.5, 1, 2].")
    name, function = _checked_metric(model, dataset, metric)
    shown = to if isinstance(to, str) else to_numpy(to).tolist()
    value = aimed_value(to, target.labels, target.width, target.is_classes)
    return _Aim(value, function, {"to": shown, "strengths": sizes, "metric": name})


def _checked_metric(
    model: Model, dataset: Dataset, metric: Any
) -> tuple[str, Callable[[torch.Tensor], Floats] | None]:
    """Return the metric's name, and the function from logits [m, O] to its values [m]."""
    if metric is None:
        return "the KL from the unedited prediction", None
    if callable(metric):
        name = getattr(metric, "__name__", "<lambda>")
        function = partial(_metric_values, metric)
        function(model.logits(np.tile(dataset.rows.tokens[:1], (3, 1)))[:, 0])
        return "the metric" if name == "<lambda>" else name, function
    top = (model.n_outputs or 1) - 1
    match [require_int("A metric's token", t, 0, top) for t in np.ravel(np.array(metric, object))]:
        case [token]:
            name, metric = f"the probability of token {token}", lambda x: x.softmax(-1)[:, token]
        case [a, b]:
            name, metric = f"the logit of token {a} less that of {b}", lambda x: x[:, a] - x[:, b]
        case _:
            raise ProbekitError("metric is one token, two tokens, or a function of the logits.")
    return name, partial(_metric_values, metric)


def _metric_values(metric: Callable[[Any], Any], logits: torch.Tensor) -> Floats:
    values = to_numpy(metric(logits.cpu().double()))
    if values.shape != logits.shape[:1]:
        raise ProbekitError(
            f"metric takes logits {list(logits.shape)} to one number for each row, but gave "
            f"{list(values.shape)}. Index it as in lambda logits: logits[:, 4] - logits[:, 7]."
        )
    return values.astype(float)


def _elsewhere(target: EditedTarget, aim: _Aim) -> EditedTarget:
    """Make trials only where the target does not have the value already."""
    editable = target.editable & (np.abs(target.values - aim.value).max(axis=1) > target.tolerance)
    if not editable.any():
        raise ProbekitError(
            f"{target.name!r} is {aim.settings['to']} already at every prefix that can be edited. "
            "Steer it to another value."
        )
    return replace(target, editable=editable)


def _within_memory(job: _Job, trials: int | None, are_sites_named: bool) -> _Job:
    """Refuse what the user asked for if it cannot fit, and cut the defaults down until they do."""
    length, lags = int(job.editable.max()) + 1, job.horizon + 1
    sampled = MIN_SEQUENCES * float(MemorySample.bytes_for(job.reader, np.array(length)))
    if job.memory and sampled > job.room:
        cause = (
            f"Fitting edits to the {job.reader.site} of prefixes of {length:,} tokens needs a "
            f"max_memory_gb of {4 * sampled / 2**30:.2g}"
        )
        cure = "Raise that, or edit at earlier positions."
        if are_sites_named:
            raise ProbekitError(f"{cause}. {cure}")
        sites = [site for site in job.sites if site not in job.memory]
        job = replace(job, sites=sites, notes=[f"{cause}, so it was left out. {cure}"])
    if (needed := pass_cost(job.reader, length, job.windows.size, lags)) > 4 * job.room:
        raise ProbekitError(
            f"Editing one prefix of {length:,} tokens needs a max_memory_gb of "
            f"{needed / 2**30:.2g}. Raise that, or edit at earlier positions."
        )
    process = job.dataset.process
    figures = 3 * len(job.sites) * (3 * job.n_random + 10)  # measures × sites × edits
    ideals = 4 * len(job.targets) * (0 if process is None else process.n_outputs)
    moves = 2 * job.windows.size * sum(target.values.shape[1] for target in job.targets)
    most = max(_LEAST_TRIALS, int(job.room / 8 / (lags * (figures + ideals) + moves)))
    count = min(job.trials, most) if trials is None else trials
    return replace(job, trials=require_int("trials", count, _LEAST_TRIALS, most))


def _towards_donors(job: _Job) -> InterventionResult:
    rows, process, probe = job.dataset.rows, job.dataset.process, _probe(job)
    rng = generator(job.dataset.seed, Draws.TRIALS)
    # Targets that are edited at the same rows share their prefixes.
    allowed = {target.editable.tobytes(): target.editable for target in job.targets}
    drawn = {key: rows.draw(editable, job.trials, rng) for key, editable in allowed.items()}
    earliest = min(int(rows.position[chosen].min()) for chosen in drawn.values())
    horizon = min(job.horizon, rows.length - 1 - earliest)
    own = {key: make_trials(process, rows, some, None, horizon, rng) for key, some in drawn.items()}

    tables, notes = Tables(_settings(job, probe) | {"horizon": horizon}), []
    experiment = _experiment(job, np.concatenate(list(drawn.values())))
    with _editing_bar(job) as bar:
        for target in job.targets:
            as_they_are = own[target.editable.tobytes()]
            chosen = as_they_are.rows
            donors, others = choose_donors(process, target, job.windows, chosen, rng)
            steered = make_trials(process, rows, chosen, donors, horizon, rng)
            design = Design(target, as_they_are, steered, donors, others)
            found = experiment.towards_donors(design, bar.update)
            tables.add(target.name, found, rows.position[chosen], trial_groups(rows, chosen))
            notes += _notes(job, target, chosen)
    return tables.result(probe, _remarks(job), notes)


def _towards_value(job: _Job, aim: _Aim) -> SteeringResult:
    rows, probe, (target,) = job.dataset.rows, _probe(job), job.targets
    rng, horizon = generator(job.dataset.seed, Draws.TRIALS), int(bool(job.memory))
    chosen = rows.draw(target.editable, job.trials, rng)
    trials = make_trials(job.dataset.process, rows, chosen, None, horizon, rng)
    experiment = _experiment(job, chosen)
    with _editing_bar(job) as bar:
        outcomes = experiment.towards_value(
            target, trials, aim.value, aim.settings["strengths"], aim.metric, bar.update
        )
    settings, group = _settings(job, probe) | aim.settings, trial_groups(rows, chosen)
    return steering_result(outcomes, group, probe, settings, _notes(job, target, chosen))


def _probe(job: _Job) -> TargetsResult | None:
    probed = job.setup.dataset.targets
    if not probed:
        return None
    evaluation = evaluate(Scorer(job.setup.dataset), job.setup.source, job.progress)
    return targets_result(evaluation, {t.name: target_result(evaluation, t) for t in probed})


def _experiment(job: _Job, chosen: Ints) -> Experiment:
    """Fit the edits for trials at some rows."""
    seed, positions = job.dataset.seed, np.unique(job.dataset.rows.position[chosen])
    covered = np.unique(np.subtract.outer(positions, np.arange(job.windows.size)).clip(min=0))
    has_others = len(job.memory) < len(job.sites)
    fits = fit_sites(job.setup, job.targets, covered, job.progress) if has_others else {}
    sample = (
        MemorySample(job.reader, job.windows, positions, job.room, seed) if job.memory else None
    )
    return Experiment(
        job.reader, job.windows, job.sites, fits, sample, job.n_random, seed, job.room
    )


def _editing_bar(job: _Job) -> Any:
    return progress_bar(job.trials * len(job.sites) * len(job.targets), "Editing", job.progress)


def _settings(job: _Job, probe: TargetsResult | None) -> dict[str, Any]:
    rows, process = job.dataset.rows, job.dataset.process
    of_probe = {k: v for k, v in (probe.settings if probe else {}).items() if k != "ngram_order"}
    return {
        "model": job.reader.model.name, "process": process and process.name, "length": rows.length,
        "rows": len(rows), "seed": job.dataset.seed, **of_probe,
        "target": [target.name for target in job.targets], "sites": list(job.sites),
        "memory": job.memory, "trials": job.trials, "random_edits": job.n_random,
        "window": job.windows.size, "positions": job.positions,
        "reference": "unedited model" if process is None else "ideal observer",
    }  # fmt: skip


def _remarks(job: _Job) -> list[str]:
    process, request, window = job.dataset.process, job.dataset.request, job.windows.size
    remarks = [f"Each edit of a site covers the last {window} positions."] if window > 1 else []
    if process is None:
        remarks.append(
            "There is no ideal observer, so each KL is from the unedited model: for steering, "
            "after it has read the donor."
        )
    elif [t.name for t in job.targets] == ["beliefs"] and isinstance(request.target, str):
        remarks.append(
            f"On {process.name} the ideal prediction fixes the belief, so no edit can tell the two "
            "apart."
        )
    return remarks


def _notes(job: _Job, target: EditedTarget, chosen: Ints) -> list[str]:
    rows, notes = job.dataset.rows, []
    if early := np.unique(rows.position[chosen[target.fold[chosen] == TRAIN_ONLY]]).tolist():
        listed = ", ".join(map(str, early[:8])) + ", ..." * (len(early) > 8)
        notes.append(
            f"Too few prefixes differ at position{'s' * (len(early) > 1)} {listed} to hold any "
            "out. The edits there were fitted on the prefixes that they were made on, and the "
            "probe does not score them."
        )
    assumed = job.reader.model.assumptions_for(texts=job.dataset.texts is not None)
    return [*notes, *job.notes, *assumed, *job.dataset.doubts, *rows.notes]
