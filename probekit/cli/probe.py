"""probekit probe"""

from functools import partial
from typing import Annotated, Any

import typer

from probekit.cli import options
from probekit.cli.data import given_data
from probekit.cli.output import results_to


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
    data: options.Data = None,
    column: options.Column = None,
    group: options.Group = None,
    max_rows: options.MaxRows = None,
    protocol: Annotated[str, typer.Option(help="held_out, or the paper's in_sample.")] = "held_out",
    causal: options.Causal = True,
    seed: options.Seed = 0,
    device: options.Device = None,
    overwrite: options.Overwrite = False,
    quiet: options.Quiet = False,
) -> None:
    """Probe a model of your own for a process's beliefs, with every control.

    With no --process, it is read from the model's own predictions. A folder of checkpoints also
    gives the curve against training.
    """
    from probekit.runs.own_model import known_process, probe_own, require_one_model

    require_one_model(checkpoint, model)
    loading: dict[str, Any] = {"bos": options.token(bos), "symbols": options.tokens(token_ids)}
    probing: dict[str, Any] = {
        "sites": options.listed(site),
        "length": length,
        "protocol": protocol,
    }
    probing |= {"seed": seed, "device": device, "progress": not quiet}
    if target:
        probing["target"] = target[0] if len(target) == 1 else target
    if max_rows is not None:
        probing["max_rows"] = max_rows
    with results_to(out, overwrite) as report:
        chosen = known_process(process, checkpoint)
        loading["causal"] = causal
        given: dict[str, Any] = {"config": config, "loading": loading, "probing": probing}
        read_data = partial(given_data, data, column, group)
        if chosen is None:
            from probekit.runs.own_process import extract_and_probe

            report(*extract_and_probe(checkpoint, model, read_data, **given))
            return
        probing["data"] = read_data(chosen.symbols)
        report(*probe_own(checkpoint, model, chosen, **given))
