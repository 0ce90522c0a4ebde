"""probekit probe"""

from pathlib import Path
from typing import Annotated, Any

import typer

from probekit.cli import options
from probekit.cli.data import given_data
from probekit.cli.output import results_to
from probekit.errors import ProbekitError


def command(
    checkpoint: options.Checkpoint = None,
    process: options.ProcessSpec = None,
    out: options.Out = None,
    model: options.Builder = None,
    config: options.Config = None,
    bos: options.Bos = None,
    token_ids: options.TokenIds = None,
    site: options.Sites = None,
    target: Annotated[
        list[str] | None, typer.Option(help="What to read; repeat it to rank several.")
    ] = None,
    length: options.Length = None,
    data: Annotated[
        Path | None,
        typer.Option(
            "--data",
            "--tokens",
            metavar="FILE",
            help="Your own sequences, or the tokens of --activations.",
        ),
    ] = None,
    column: options.Column = None,
    group: options.Group = None,
    unit: options.Unit = "auto",
    separator: options.Separator = None,
    labels: options.Labels = None,
    label_column: options.LabelColumn = None,
    classes: options.Classes = None,
    groups: options.Groups = None,
    groups_column: options.GroupsColumn = None,
    activations: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="In place of a model: .npy, .npz or .safetensors."),
    ] = None,
    untrained: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE", help="An untrained network's checkpoint or activations; repeat it."
        ),
    ] = None,
    untrained_draws: options.UntrainedDraws = None,
    max_rows: options.MaxRows = None,
    max_memory_gb: options.MaxMemory = None,
    protocol: Annotated[str, typer.Option(help="held_out, or the paper's in_sample.")] = "held_out",
    causal: options.Causal = True,
    seed: options.Seed = 0,
    device: options.Device = None,
    overwrite: options.Overwrite = False,
    quiet: options.Quiet = False,
) -> None:
    """Probe a model of your own, or its saved activations, for beliefs or labels.

    With neither --process nor labels, the process is read from the model's own predictions. A
    folder of checkpoints also gives the curve against training.
    """
    from probekit.data.readers.label_files import LabelFiles
    from probekit.runs.own_model import known_process, probe_own, require_one_model

    if activations is None:
        require_one_model(checkpoint, model)
    elif checkpoint is not None or model is not None:
        raise ProbekitError("Name either a model or --activations, not both.")
    files = LabelFiles(
        labels=labels, label_column=label_column, groups=groups, groups_column=groups_column
    )
    loading: dict[str, Any] = {"bos": options.token(bos), "token_ids": options.tokens(token_ids)}
    probing = options.given(
        target=target[0] if target and len(target) == 1 else target or None, classes=classes,
        max_memory_gb=max_memory_gb, protocol=protocol, seed=seed, progress=not quiet,
    ) | {"sites": options.listed(site)}  # fmt: skip
    running = options.given(
        length=length, max_rows=max_rows, untrained_draws=untrained_draws, device=device
    )
    with results_to(out, overwrite) as report:
        if activations is not None:
            from probekit.runs.stored_activations import probe_stored

            unused = options.given(
                **running, bos=bos, token_ids=token_ids, config=config, no_causal=not causal or None
            )
            if unused:
                flag = next(iter(unused)).replace("_", "-")
                raise ProbekitError(f"--{flag} is for a model. Leave it out with --activations.")
            reading = options.given(
                column=column,
                group=group,
                separator=separator,
                unit=None if unit == "auto" else unit,
            )
            result = probe_stored(
                activations, known_process(process, None), files, untrained=untrained or (),
                tokens=data, reading=reading, say=lambda line: print(line, end="\n\n"), **probing,
            )  # fmt: skip
            return report(result)
        if data is None and files != LabelFiles():
            raise ProbekitError("Labels and groups go with sequences. Name those with --data.")

        def read_data(symbols: tuple[str, ...] | None) -> Any:
            return given_data(data, column, group, symbols, unit, separator)

        chosen = known_process(process, checkpoint)
        loading["causal"] = causal
        probing |= running | {"untrained": untrained}
        given: dict[str, Any] = {"config": config, "loading": loading, "probing": probing}
        if chosen is None and not files.has_labels:
            from probekit.runs.own_process import extract_and_probe

            if files != LabelFiles():
                raise ProbekitError("Groups need labels or a --process. Name one of those too.")
            return report(*extract_and_probe(checkpoint, model, read_data, **given))
        sequences = probing["data"] = read_data(None if chosen is None else chosen.symbols)
        if data is not None:
            probing |= files.of_sequences(data, sequences, group)
        report(*probe_own(checkpoint, model, chosen, **given))
