"""[texts]: the user's texts with their labels, which the model's own tokenizer reads."""

from pathlib import Path

import numpy as np

from probekit.data.readers.label_files import LabelFiles
from probekit.data.readers.text_files import read_texts
from probekit.errors import ProbekitError
from probekit.runs.analysis_table import ANALYSES
from probekit.runs.inputs import with_paths
from probekit.runs.stage import WITH_RESULTS, Options, Run, absolute, checked_options, keys_of

_LABEL_KEYS = ("label_column", "groups", "groups_column")


def resolve(options: Options, base: Path) -> Options:
    keys = keys_of(read_texts, without=["labels"])
    keys |= {name: keys_of(LabelFiles)[name] for name in _LABEL_KEYS}
    return with_paths(checked_options(options, "texts", keys), lambda path: absolute(path, base))


def execute(
    run: Run,
    /,
    path: str,
    *,
    label_column: str | list[str] | None = None,
    groups: str | None = None,
    groups_column: str | None = None,
    **reading: str,
) -> None:
    """Read the texts, and the labels and groups that are named."""
    _check_sections(run, has_labels=label_column is not None)
    run.texts, labels = read_texts(path, label_column, **reading)
    run.say(f"Read {path}: {len(run.texts):,} texts.")
    run.labelling = LabelFiles(groups=groups, groups_column=groups_column).read(
        path, np.ones(len(run.texts), int), group=reading.get("group"), format=reading.get("format")
    )
    if labels is not None:
        run.labelling["labels"] = labels


def _check_sections(run: Run, has_labels: bool) -> None:
    """Refuse a section that would ignore the texts, or that has no labels to read."""
    for section in (name for name in ("process", "data", *WITH_RESULTS) if name in run.task):
        analysis = ANALYSES.get(section)
        if analysis is None or "texts" not in keys_of(analysis.function):
            raise ProbekitError(f"[{section}] does not go with [texts]. Leave one of them out.")
        if analysis.needs_process and not has_labels:
            raise ProbekitError(
                "Name the texts' column of labels, as in --label-column label. In a task that is "
                "label_column, under [texts]."
            )
