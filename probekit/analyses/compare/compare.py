"""`compare`: two models' predictions and representations side by side."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import combinations
from typing import Any

from probekit.analyses.compare.result import MEASURES, Comparison, ComparisonMatrix
from probekit.analyses.compare.scores import gather
from probekit.analyses.compare.verdict import compare_pair, gather_pairs
from probekit.data.rows import MAX_ROWS
from probekit.errors import ProbekitError, require_choice
from probekit.evidence.dataset import Request, require_process
from probekit.evidence.row_choice import make_dataset
from probekit.evidence.setup import Setup, ready_model, set_up
from probekit.evidence.untrained import UNTRAINED_DRAWS
from probekit.linear.moments import MAX_WIDTH
from probekit.models.model import Model
from probekit.plans import Plan, planned
from probekit.processes.process import Process
from probekit.similarity.predictions import check_size

MAX_MODELS = 32
_DEFAULT_WIDTH = 4096  # of one model's default sites, side by side


@planned
def compare(
    *models_then_process: Any,
    process: Process | None = None,
    sites: str | Sequence[str] | None = None,
    sites_b: str | Sequence[str] | None = None,
    measures: Sequence[str] = ("cka", "cca", "shape_angle"),
    target: str | Any = "beliefs",
    length: int | None = None,
    data: Any = None,
    max_rows: int = MAX_ROWS,
    untrained: Any = None,
    untrained_draws: int = UNTRAINED_DRAWS,
    seed: int = 0,
    device: str | None = None,
    progress: bool = True,
) -> Plan[Comparison | ComparisonMatrix]:
    """Compare what models predict and how they represent it, and say what that can mean.

    Call it as `compare(model_a, model_b, process)`, or as `compare(models, process)` with a list
    or a dict by name, which compares every two and returns a `ComparisonMatrix`.

    Args:
        *models_then_process: The models, of any widths and families. They are not changed.
        process: Supplies the sequences and the beliefs, if it is not the last argument.
        sites: Where to read. By default, each block's output for two models, and no more than the
            final embedding for a list. The final embedding is always read.
        sites_b: The second model's sites, where they differ from the first's.
        measures: Any of `"cka"`, `"cca"`, `"gulp"`, `"procrustes"`, `"shape_angle"` and
            `"svd_distance"`. CKA is always computed.
        target: The one quantity whose readouts are compared, as in `probe`.
        length: The longest prefix. By default the shortest training length or context.
        data: Your own sequences, in place of the process's.
        max_rows: Every prefix is used if there are no more than this; otherwise a sample.
        untrained: Untrained networks of your own: a list with an entry for each model, in order,
            each as in `probe`.
        untrained_draws: How many untrained networks to make for each model, of each kind.
        seed: Sets the sample, the folds, the controls and the pivot search.
        device: Where to run the models; CUDA where present.
        progress: Whether to show a bar.
    """
    given, process, is_list = _arguments(models_then_process, process)
    request = Request(process=require_process(process), target=target, seed=seed)
    measures = list(
        dict.fromkeys(["cka", *([measures] if isinstance(measures, str) else measures)])
    )
    for measure in measures:
        require_choice("measure", measure, MEASURES)
    if is_list and sites_b is not None:
        raise ProbekitError("sites_b is for two models. With a list, sites applies to them all.")
    twins = [None] * len(given) if untrained is None else untrained
    if not isinstance(twins, list | tuple) or len(twins) != len(given):
        raise ProbekitError(
            f"untrained must be a list with an entry for each of the {len(given)} models."
        )

    models, setups = {}, []
    for label, model in given.items():
        with _about(label):
            models[label] = ready_model(model, process, device)
    limiting = min(
        models.values(), key=lambda m: (not (m.training_length or m.context), m.default_length)
    )
    dataset = make_dataset(limiting, request, length, data, max_rows)
    if len(dataset.targets) != 1 or dataset.targets[0].is_classes:
        raise ProbekitError("compare takes one target, which is a quantity. Call it once for each.")
    check_size(len(dataset.rows), process.n_outputs)
    for index, (label, model) in enumerate(models.items()):
        with _about(label):
            names = _sites(model, sites_b if index == 1 and sites_b is not None else sites, is_list)
            setups.append(set_up(
                model, dataset, sites=names, untrained=twins[index],
                untrained_draws=untrained_draws, device=device,
            ))  # fmt: skip
        setups[-1].require_logits(
            "its predictions cannot be compared. Pass its activations to the measures in "
            "probekit.similarity instead."
        )
    width = sum(sum(setup.source.features.widths.values()) for setup in setups)
    if width > MAX_WIDTH:
        raise ProbekitError(
            f"The models' sites have {width:,} features in all, past the limit of {MAX_WIDTH:,}. "
            "Compare fewer models, or name fewer sites with sites=."
        )
    named = dict(zip(models, setups, strict=True))
    return Plan(_run, named, measures, is_list, untrained_draws, progress)


def _run(
    setups: Mapping[str, Setup], measures: Sequence[str], is_list: bool, draws: int, progress: bool
) -> Comparison | ComparisonMatrix:
    found = gather(list(setups.values()), draws, progress)
    pairs = {
        (a, b): compare_pair(found, {a: i, b: j}, measures)
        for (i, a), (j, b) in combinations(enumerate(setups), 2)
    }
    return gather_pairs(pairs) if is_list else pairs["A", "B"]


@contextmanager
def _about(label: str) -> Iterator[None]:
    try:
        yield
    except ProbekitError as error:
        raise ProbekitError(f"Model {label}: {error}") from error


def _arguments(arguments: tuple[Any, ...], process: Any) -> tuple[dict[str, Any], Process, bool]:
    """Return the models by label, the process, and whether the models came as a list."""
    *models, process = arguments if process is None and arguments else (*arguments, process)
    if len(models) == 2:
        return dict(zip("AB", models, strict=True)), process, False
    if len(models) != 1 or not isinstance(models[0], list | tuple | Mapping):
        raise ProbekitError("Call compare(model_a, model_b, process) or compare(models, process).")
    several = models[0].items() if isinstance(models[0], Mapping) else enumerate(models[0])
    named = {str(label): model for label, model in several}
    if not 2 <= len(named) == len(models[0]) <= MAX_MODELS:
        raise ProbekitError(
            f"Give from 2 to {MAX_MODELS} models, each with a name of its own; got {len(named)}."
        )
    return named, process, True


def _sites(model: Model, asked: str | Sequence[str] | None, is_list: bool) -> list[str]:
    """Return the sites to read, with the final embedding last."""
    names = list(model.resolve_sites(asked))
    final = model.final_site or names[-1]
    if asked is None and is_list:
        return [final]
    names = [name for name in names if name != final]
    if asked is None and names:
        widest = max(x.shape[-1] for x in model.activations([[0]], [*names, final]).values())
        room = max(_DEFAULT_WIDTH // widest - 1, 0)
        names = names[:: -(-len(names) // room)] if room else []  # evenly spaced blocks
    return [*names, final]
