"""`compare`: two models' predictions and representations side by side."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

from probekit.errors import ProbekitError, require_choice
from probekit.models.model import Model
from probekit.probing.probe import prepared, rows_for
from probekit.probing.study import check_request
from probekit.processes.process import Process
from probekit.processes.rows import MAX_ROWS, Rows
from probekit.similarity.comparison_results import MEASURES, Comparison, ComparisonMatrix
from probekit.similarity.findings import compare_pair, gather_pairs
from probekit.similarity.predictions import check_size
from probekit.similarity.survey import survey

MAX_MODELS = 32
_DEFAULT_WIDTH = 4096  # of one model's default sites, side by side


def compare(
    *models_then_process: Any,
    process: Process | None = None,
    sites: str | Sequence[str] | None = None,
    sites_b: str | Sequence[str] | None = None,
    measures: Sequence[str] = ("cka", "cca", "shape_angle"),
    length: int | None = None,
    data: Any = None,
    max_rows: int = MAX_ROWS,
    seed: int = 0,
    device: str | None = None,
    progress: bool = True,
) -> Comparison | ComparisonMatrix:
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
        length: The longest prefix. By default the shortest training length or context.
        data: Your own sequences, in place of the process's.
        max_rows: Every prefix is used if there are no more than this; otherwise a sample.
        seed: Sets the sample, the folds, the controls and the pivot search.
        device: Where to run the models; CUDA where present.
        progress: Whether to show a bar.
    """
    todo = plan(
        *models_then_process, process=process, sites=sites, sites_b=sites_b, measures=measures,
        length=length, data=data, max_rows=max_rows, seed=seed, device=device,
    )  # fmt: skip
    found = survey(list(todo.models.values()), todo.sites, todo.process, todo.rows, seed, progress)
    pairs = {
        (a, b): compare_pair(found, {a: i, b: j}, todo.measures, seed)
        for (i, a), (j, b) in combinations(enumerate(todo.models), 2)
    }
    return gather_pairs(pairs) if todo.is_list else pairs["A", "B"]


class Plan(NamedTuple):
    models: dict[str, Model]  # by label
    sites: list[list[str]]
    process: Process
    rows: Rows
    measures: list[str]
    is_list: bool


def plan(
    *models_then_process: Any,
    process: Process | None = None,
    sites: str | Sequence[str] | None = None,
    sites_b: str | Sequence[str] | None = None,
    measures: Sequence[str] = (),
    length: int | None = None,
    data: Any = None,
    max_rows: int = MAX_ROWS,
    seed: int = 0,
    device: str | None = None,
) -> Plan:
    """What `compare` would do with these arguments, or the reason why it cannot."""
    given, process, is_list = _arguments(models_then_process, process)
    check_request(process, "held_out", "prefixes", seed)
    measures = list(
        dict.fromkeys(["cka", *([measures] if isinstance(measures, str) else measures)])
    )
    for measure in measures:
        require_choice("measure", measure, MEASURES)
    if is_list and sites_b is not None:
        raise ProbekitError("sites_b is for two models. With a list, sites applies to them all.")

    models, chosen = [], []
    for index, (label, model) in enumerate(given.items()):
        try:
            models.append(prepared(model, process, device))
            asked = sites_b if index == 1 and sites_b is not None else sites
            chosen.append(_sites(models[-1], asked, is_list))
        except ProbekitError as error:
            raise ProbekitError(f"Model {label}: {error}") from error
    limiting = min(models, key=lambda m: (not (m.training_length or m.context), m.default_length))
    rows = rows_for(limiting, process, length, data, max_rows, seed=seed)
    for model in models:
        model.check_length(rows.length)
    check_size(len(rows), process.n_outputs)
    named = dict(zip(given, models, strict=True))
    return Plan(named, chosen, process, rows.with_folds(seed), measures, is_list)


def _arguments(arguments: tuple[Any, ...], process: Any) -> tuple[dict[str, Any], Process, bool]:
    """The models by label, the process, and whether the models came as a list."""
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
    """The sites to read, with the final embedding last."""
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
