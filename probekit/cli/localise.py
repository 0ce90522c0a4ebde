"""probekit localise"""

from typing import Annotated

import typer

import probekit
from probekit.cli import options
from probekit.cli.data import given_data
from probekit.cli.output import results_to
from probekit.errors import ProbekitError


def command(
    checkpoint: Annotated[
        str | None, typer.Argument(help="A checkpoint, a run folder or a Hugging Face name.")
    ] = None,
    process: options.ProcessSpec = None,
    out: options.Out = None,
    target: Annotated[str, typer.Option(help="What to find the components of.")] = "beliefs",
    site: Annotated[
        list[str] | None,
        typer.Option(
            "--site", "--sites", help="One site of the stream. By default, after the last block."
        ),
    ] = None,
    model: options.Builder = None,
    config: options.Config = None,
    bos: options.Bos = None,
    token_ids: options.TokenIds = None,
    causal: options.Causal = True,
    length: options.Length = None,
    max_rows: options.MaxRows = None,
    data: options.Data = None,
    column: options.Column = None,
    group: options.Group = None,
    unit: options.Unit = "auto",
    separator: options.Separator = None,
    labels: options.Labels = None,
    label_column: options.LabelColumn = None,
    classes: options.Classes = None,
    groups: options.Groups = None,
    groups_column: options.GroupsColumn = None,
    untrained: options.Untrained = None,
    untrained_draws: options.UntrainedDraws = None,
    seed: options.Seed = 0,
    device: options.Device = None,
    overwrite: options.Overwrite = False,
    quiet: options.Quiet = False,
) -> None:
    """Find which heads and MLPs of a transformer write a belief or label, and which are needed."""
    from probekit.data.readers.label_files import LabelFiles
    from probekit.runs.own_model import (
        chosen_process,
        known_process,
        named_model,
        named_twins,
        require_one_model,
    )

    require_one_model(checkpoint, model)
    loading = {"bos": options.token(bos), "token_ids": options.tokens(token_ids), "causal": causal}
    files = LabelFiles(
        labels=labels, label_column=label_column, groups=groups, groups_column=groups_column
    )
    if data is None and files != LabelFiles():
        raise ProbekitError("Labels and groups go with sequences. Name those with --data.")
    more = options.given(max_rows=max_rows, classes=classes, untrained_draws=untrained_draws)
    with results_to(out, overwrite) as report:
        chosen = (known_process if files.has_labels else chosen_process)(process, checkpoint)
        symbols = None if chosen is None else chosen.symbols
        sequences = given_data(data, column, group, symbols, unit, separator)
        if data is not None and sequences is not None:
            more |= files.of_sequences(data, sequences, group)
        result = probekit.localise(
            named_model(checkpoint, model, config, loading), chosen, target=target,
            sites=options.listed(site), length=length, data=sequences, seed=seed, device=device,
            untrained=named_twins(untrained, config, loading), progress=not quiet, **more,
        )  # fmt: skip
        report(result)
