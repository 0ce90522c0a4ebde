"""probekit localise"""

from typing import Annotated, Any

import typer

import probekit
from probekit.cli import options
from probekit.cli.data import given_data
from probekit.cli.output import results_to


def command(
    checkpoint: Annotated[
        str | None, typer.Argument(help="A checkpoint, a run folder or a Hugging Face name.")
    ] = None,
    process: options.ProcessSpec = None,
    out: options.Out = None,
    target: Annotated[str, typer.Option(help="What to find the components of.")] = "beliefs",
    site: Annotated[
        str | None, typer.Option(help="Where to read the stream. By default, after the last block.")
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
    seed: options.Seed = 0,
    device: options.Device = None,
    overwrite: options.Overwrite = False,
    quiet: options.Quiet = False,
) -> None:
    """Find which heads and MLPs of a transformer write a belief, and which are needed for it."""
    from probekit.runs.own_model import chosen_process, named_model, require_one_model

    require_one_model(checkpoint, model)
    loading = {"bos": options.token(bos), "symbols": options.tokens(token_ids), "causal": causal}
    rows: dict[str, Any] = {} if max_rows is None else {"max_rows": max_rows}
    with results_to(out, overwrite) as report:
        chosen = chosen_process(process, checkpoint)
        sequences = given_data(data, column, group, chosen.symbols, unit, separator)
        result = probekit.localise(
            named_model(checkpoint, model, config, loading), chosen, target=target, site=site,
            length=length, data=sequences, seed=seed, device=device, progress=not quiet, **rows,
        )  # fmt: skip
        report(result)
