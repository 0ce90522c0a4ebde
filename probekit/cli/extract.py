"""probekit extract"""

from typing import Annotated, Any

import typer

from probekit.cli import options
from probekit.cli.output import results_to


def command(
    checkpoint: options.Checkpoint = None,
    process: Annotated[
        str | None, typer.Option(help="A process to set beside the result, such as mess3.")
    ] = None,
    out: options.Out = None,
    n_states: Annotated[
        int | None, typer.Option("--n-states", "--states", help="Chosen unless given.")
    ] = None,
    family: Annotated[
        str | None, typer.Option(help="Fit the parameters of a named process, such as mess3.")
    ] = None,
    model: options.Builder = None,
    config: options.Config = None,
    bos: options.Bos = None,
    token_ids: options.TokenIds = None,
    length: options.Length = None,
    max_rows: options.MaxRows = None,
    causal: options.Causal = True,
    seed: options.Seed = 0,
    device: options.Device = None,
    overwrite: options.Overwrite = False,
    quiet: options.Quiet = False,
) -> None:
    """Find the process that a model's predictions follow.

    --out also gets it as a process file. A folder of checkpoints shows its states appear.
    """
    from probekit.analyses.extract.result import PROCESS_FILE
    from probekit.runs.own_model import known_process, require_one_model
    from probekit.runs.own_process import extract_own

    require_one_model(checkpoint, model)
    loading = {"bos": options.token(bos), "token_ids": options.tokens(token_ids), "causal": causal}
    extracting: dict[str, Any] = {
        "n_states": n_states, "family": family, "length": length, "max_rows": max_rows,
        "seed": seed, "device": device, "progress": not quiet,
    }  # fmt: skip
    with results_to(out, overwrite, [PROCESS_FILE]) as report:
        given = known_process(process, checkpoint)
        report(
            *extract_own(
                checkpoint, model, given, config=config, loading=loading, extracting=extracting
            )
        )
