"""probekit fit-hmm"""

import re
from pathlib import Path
from typing import Annotated

import typer

from probekit.cli import options
from probekit.cli.data import read_and_print
from probekit.cli.output import results_to
from probekit.errors import ProbekitError


def command(
    file: Annotated[Path, typer.Argument(help="Sequences: text, CSV, JSON, .npy or .npz.")],
    states: Annotated[
        str, typer.Option(help="How many: 8, or sizes to choose among: 2-8 or 16,32,64.")
    ],
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The folder for the report and process.npz.")
    ] = None,
    method: Annotated[str, typer.Option(help="belief_net, baum_welch or spectral.")] = "belief_net",
    unit: options.Unit = "auto",
    separator: options.Separator = None,
    column: options.Column = None,
    group: options.Group = None,
    skip_rows: Annotated[int | None, typer.Option(help="Lines to leave out at the top.")] = None,
    symbols: Annotated[
        str | None, typer.Option(help="The alphabet, as in A,C,G,T or a JSON list.")
    ] = None,
    against: Annotated[
        str | None, typer.Option(metavar="PROCESS", help="A known process to measure the fit by.")
    ] = None,
    validation: Annotated[float, typer.Option(help="The share to hold out.")] = 0.1,
    chunk_length: Annotated[int | None, typer.Option(help="Cut longer sequences to this.")] = None,
    restarts: Annotated[int | None, typer.Option(help="How many random starts.")] = None,
    split_states: Annotated[
        bool, typer.Option(help="--no-split-states gives the paper's plain recipe.")
    ] = True,
    split_rounds: Annotated[int | None, typer.Option(help="How many splits to try.")] = None,
    steps: Annotated[int | None, typer.Option(help="The most steps of the method.")] = None,
    patience: Annotated[
        int | None, typer.Option(help="Checks without progress before stopping; 0 never stops.")
    ] = None,
    seed: options.Seed = 0,
    overwrite: options.Overwrite = False,
    quiet: options.Quiet = False,
) -> None:
    """Learn an HMM from your own sequences, to probe for its beliefs.

    Pass the process.npz that it saves as --process to the other commands.
    """
    from probekit.hmm_fitting.fit import fit_hmm
    from probekit.hmm_fitting.learned import HMMFit, with_match
    from probekit.process_files.specs import build_process

    sizes = _sizes(states)
    if against is not None and symbols is not None:
        raise ProbekitError("--against sets the alphabet. Leave --symbols out.")
    known = None if against is None else build_process(against)
    alphabet = options.tokens(symbols) if known is None else known.symbols
    effort = {"restarts": restarts, "split_rounds": split_rounds, "patience": patience}
    with results_to(out, overwrite, HMMFit.extra_files) as report:
        sequences = read_and_print(
            file, symbols=None if alphabet is None else [str(symbol) for symbol in alphabet],
            unit=unit, skip_rows=skip_rows, column=column, group=group, separator=separator,
        )  # fmt: skip
        fit = fit_hmm(
            sequences, sizes, method=method, validation=validation, chunk_length=chunk_length,
            split_states=split_states, steps=steps, seed=seed, progress=not quiet,
            **{name: value for name, value in effort.items() if value is not None},  # type: ignore[arg-type]
        )  # fmt: skip
        try:
            fit = fit if known is None else with_match(fit, known)
        except ProbekitError:  # the fit is worth keeping, but not at the cost of an earlier one
            report(fit, save=not overwrite)
            raise
        report(fit)


def _sizes(text: str) -> range | list[int]:
    if span := re.fullmatch(r"\s*(\d{1,9})\s*(?:-|\.\.)\s*(\d{1,9})\s*", text):
        return range(int(span[1]), int(span[2]) + 1)
    if re.fullmatch(r"\s*\d{1,9}(\s*,\s*\d{1,9})*\s*", text):
        return [int(size) for size in text.split(",")]
    raise ProbekitError(
        f"--states takes 8, a range such as 2-8, or a list such as 4,8; got {text!r}."
    )
