"""probekit spectrum"""

from typing import Annotated, Any

import typer

from probekit.cli import options
from probekit.cli.data import given_data
from probekit.cli.output import results_to


def command(
    checkpoint: Annotated[
        str | None,
        typer.Argument(help="A checkpoint, a folder of them, a run folder or a Hugging Face name."),
    ] = None,
    process: options.ProcessSpec = None,
    out: options.Out = None,
    model: options.Builder = None,
    config: options.Config = None,
    bos: options.Bos = None,
    token_ids: options.TokenIds = None,
    site: options.Sites = None,
    length: options.Length = None,
    data: options.Data = None,
    column: options.Column = None,
    group: options.Group = None,
    unit: options.Unit = "auto",
    separator: options.Separator = None,
    untrained: options.Untrained = None,
    untrained_draws: options.UntrainedDraws = None,
    max_rows: options.MaxRows = None,
    directions: Annotated[
        int | None, typer.Option(help="For a product, the directions compared for each factor.")
    ] = None,
    causal: options.Causal = True,
    seed: options.Seed = 0,
    device: options.Device = None,
    overwrite: options.Overwrite = False,
    quiet: options.Quiet = False,
) -> None:
    """Count the dimensions that a model's activations take, beside untrained networks.

    It needs a process, or --data alone. A folder of checkpoints also gives the curve against
    training.
    """
    from probekit.analyses.spectrum.spectrum import spectrum
    from probekit.runs.own_model import (
        chosen_process,
        known_process,
        named_model,
        named_twins,
        require_one_model,
    )

    require_one_model(checkpoint, model)
    sites = options.listed(site)
    loading: dict[str, Any] = {"bos": options.token(bos), "token_ids": options.tokens(token_ids)}
    loading["causal"] = causal
    more = options.given(max_rows=max_rows, untrained_draws=untrained_draws)
    with results_to(out, overwrite) as report:
        chosen = (chosen_process if data is None else known_process)(process, checkpoint)
        symbols = None if chosen is None else chosen.symbols
        more["data"] = given_data(data, column, group, symbols, unit, separator)
        source = checkpoint if model is None else named_model(None, model, config, loading, sites)
        more |= loading | {"config": config} if model is None else {}
        more["untrained"] = named_twins(untrained, config, loading)
        result = spectrum(
            source, chosen, sites=sites, length=length, directions=directions, seed=seed,
            device=device, progress=not quiet, **more,
        )  # fmt: skip
        report(result)
