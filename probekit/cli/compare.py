"""probekit compare"""

from pathlib import Path
from typing import Annotated, Any

import typer

from probekit.cli import options
from probekit.cli.data import given_data
from probekit.cli.output import results_to
from probekit.errors import ProbekitError


def command(
    checkpoints: Annotated[
        list[str],
        typer.Argument(help="Two or more checkpoints, run folders or Hugging Face names."),
    ],
    process: options.ProcessSpec = None,
    out: options.Out = None,
    config: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="For checkpoints that lack one; once, or once for each."),
    ] = None,
    bos: options.Bos = None,
    token_ids: options.TokenIds = None,
    site: options.Sites = None,
    site_b: Annotated[
        list[str] | None,
        typer.Option("--site-b", "--sites-b", help="The second model's sites, if they differ."),
    ] = None,
    measure: Annotated[
        list[str] | None,
        typer.Option(help="cka, cca, gulp, procrustes, shape_angle or svd_distance; repeat it."),
    ] = None,
    length: options.Length = None,
    data: options.Data = None,
    column: options.Column = None,
    group: options.Group = None,
    unit: options.Unit = "auto",
    separator: options.Separator = None,
    max_rows: options.MaxRows = None,
    seed: options.Seed = 0,
    device: options.Device = None,
    overwrite: options.Overwrite = False,
    quiet: options.Quiet = False,
) -> None:
    """Compare what models predict and how they represent it.

    More than two give the matrix of every pair. --bos and --token-ids apply to them all.
    """
    if len(checkpoints) < 2:
        raise ProbekitError("Name two models or more, as in: probekit compare A B --process mess3")
    if config and len(config) not in (1, len(checkpoints)):
        raise ProbekitError("Give --config once for all the checkpoints, or once for each.")

    from probekit.analyses.compare.compare import compare
    from probekit.models.checkpoints.loading import load
    from probekit.runs.own_model import chosen_process

    with results_to(out, overwrite) as report:
        chosen = chosen_process(process, checkpoints[0])
        sequences = given_data(data, column, group, chosen.symbols, unit, separator)
        loading: dict[str, Any] = {
            "bos": options.token(bos),
            "token_ids": options.tokens(token_ids),
        }
        models = [
            load(name, config=config[index % len(config)] if config else None, **loading)
            for index, name in enumerate(checkpoints)
        ]
        given: dict[str, Any] = {
            "sites": options.listed(site),
            "sites_b": options.listed(site_b),
            "measures": options.listed(measure),
            "length": length,
            "data": sequences,
            "max_rows": max_rows,
        }
        result = compare(
            *(models if len(models) == 2 else [models]), chosen, seed=seed, device=device,
            progress=not quiet,
            **{key: value for key, value in given.items() if value is not None},
        )  # fmt: skip
        named = zip(result.models.index, checkpoints, strict=True)
        report(result, heading="\n".join(f"{label}: {name}" for label, name in named))
