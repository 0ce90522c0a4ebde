"""`probe`: read beliefs or labels out of a model, beside everything the score has to beat."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

from probekit.evidence.dataset import Request
from probekit.evidence.evaluation import Scorer, evaluate
from probekit.evidence.family_fit import family_remarks
from probekit.evidence.probe_results.assembly import Remarks, result_of
from probekit.evidence.probe_results.probe_result import ProbeResult
from probekit.evidence.probe_results.several_targets import TargetsResult
from probekit.evidence.setup import Setup, set_up
from probekit.evidence.targets import ClassesSpec
from probekit.evidence.untrained import UNTRAINED_DRAWS
from probekit.plans import Plan, planned
from probekit.processes.process import Process


@planned
def probe(
    model: Any,
    process: Process | None = None,
    *,
    target: str | list[str] | Any = "beliefs",
    texts: Any = None,
    labels: Any = None,
    pool: str | Sequence[str] | None = None,
    classes: ClassesSpec = None,
    groups: Any = None,
    mask: Any = None,
    sites: str | Sequence[str] | None = None,
    concat: bool | None = None,
    length: int | None = None,
    data: Any = None,
    max_rows: int | None = None,
    untrained: Any = None,
    untrained_draws: int = UNTRAINED_DRAWS,
    protocol: str = "held_out",
    split: str = "prefixes",
    max_memory_gb: float | None = None,
    seed: int = 0,
    device: str | None = None,
    progress: bool = True,
) -> Plan[Any]:
    """Fit a linear readout of a belief or a label at each site, and test it against its controls.

    Args:
        model: A probekit model, or a live transformer-lens or Hugging Face one. It is not changed.
        process: Supplies the sequences and the beliefs. Without one, pass `texts` or `data`,
            and either `labels` or a function as `target`.
        target: What to read: a name, or a function from tokens [n, L] to values [n, L, k]. The
            names are `"beliefs"`, `"next_token"`, `"token_ahead.K"`, `"constrained_belief"`,
            `"unexplained_belief"`, `"hidden_state"`, and those of a mixture's or product's parts.
            A list or dict of targets shares one pass, and returns a `TargetsResult`.
        texts: Strings, lists of words, or conversations for the chat template. The model's own
            tokenizer reads them, with its special tokens.
        labels: One for each text or sequence, or for each of its words or tokens; or a dict of
            several. Whole numbers, strings and booleans are classes, and floats are quantities.
            None, NaN and -100 mark a gap.
        pool: Which activation stands for a text or word: that of its "last" or "first" token, or
            the "mean". By default the last, but the mean for an encoder's whole text. A list
            compares them in one pass.
        classes: Whether the labels, or a target function's values, are classes and not
            quantities. A list names the targets that are. By default their type says.
        groups: A name for each text or sequence. A group is held out whole.
        mask: True where a label is to be used. The model still reads the other positions.
        sites: Where to read. Each block's output by default; `model.sites` lists them all.
        concat: Whether to read the sites side by side too. By default, up to 2,048 features.
        length: The longest prefix. By default the training length where known, else the context
            up to 128, else 16. Labelled sequences are cut only at the model's context.
        data: Your own sequences, of any lengths, in place of the process's.
        max_rows: Every prefix is used if there are no more than this; otherwise a sample. By
            default 100,000, or 10,000 of a process's for a model of ten million parameters.
        untrained: Untrained models of your own, as a further control.
        untrained_draws: How many untrained networks to make, of each kind.
        protocol: `"held_out"`, or `"in_sample"` to compare with Shai et al. (2024).
        split: Hold out subtrees of `"prefixes"`, or whole `"beliefs"` where there are few.
        max_memory_gb: For activations and covariances; 2 by default. Sites that would not fit
            together are read a few at a time, which takes more passes over the model.
        seed: Sets the sample, the folds and the controls.
        device: Where to run the model; CUDA where present.
        progress: Whether to show a bar.

    Returns:
        A `ProbeResult`, or a `TargetsResult` for several targets.
    """
    request = Request(
        process=process, target=target, labels=labels, classes=classes, groups=groups, mask=mask,
        protocol=protocol, split=split, seed=seed, texts=texts, pool=pool,
    )  # fmt: skip
    setup = set_up(
        model, request, sites=sites, concat=concat, length=length, data=data, max_rows=max_rows,
        untrained=untrained, untrained_draws=untrained_draws, max_memory_gb=max_memory_gb,
        device=device,
    )  # fmt: skip
    return Plan(_run, setup, progress)


def _run(setup: Setup, progress: bool) -> ProbeResult | TargetsResult:
    return result_of(evaluate(Scorer(setup.dataset), setup.source, progress), _remarks(setup))


def _remarks(setup: Setup) -> Remarks:
    dataset, process = setup.dataset, setup.dataset.process

    @cache  # several targets share one fit
    def remarks(verdict: str | None) -> list[str]:
        if process is None or verdict != "does_not_predict":
            return []
        return family_remarks(setup.model, process, dataset.rows.length, dataset.seed)

    return remarks
