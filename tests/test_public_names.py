"""What a release offers keeps working. Run this file to print the current names and arguments."""

import inspect
import re
from pathlib import Path

import typer

import probekit as pk
from probekit.cli.main import app

MEMBERS = {
    "Process": "sample beliefs next_token log_prob encode prefixes belief_graph optimal_loss save "
    "next_token_from next_belief_from sample_states",
    "HMM": "from_matrices",
    "Model": "logits activations unembedding untrained copy save run attention components_before "
    "to_transformer_lens",
    "Result": "plot save to_latex to_csv",
    "LinearProbe": "fit predict",
    "RidgeProbe": "fit predict",
    "LogisticProbe": "fit predict predict_proba decision_function",
}


def described(name, thing):
    """A line for the name, and one for each argument, so that adding one changes no line."""
    yield name
    if not callable(thing) or (inspect.isclass(thing) and issubclass(thing, Exception)):
        return
    if inspect.isabstract(thing):
        return
    for place, parameter in enumerate(inspect.signature(thing).parameters.values()):
        where = (
            f"at {place}" if "POSITIONAL" in parameter.kind.name else parameter.kind.name.lower()
        )
        default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
        yield f"{name}({parameter.name}{default}) {where}"


def public_lines():
    for module, prefix in ((pk, "pk"), (pk.plots, "pk.plots"), (pk.similarity, "pk.similarity")):
        for name in sorted(module.__all__):
            yield from described(f"{prefix}.{name}", getattr(module, name))
    for owner, members in MEMBERS.items():
        for name in members.split():
            yield from described(f"pk.{owner}.{name}", getattr(getattr(pk, owner), name))
    for name, command in typer.main.get_command(app).commands.items():
        yield from (f"probekit {name} {flag}" for option in command.params for flag in option.opts)


def test_public_names_and_signatures_are_those_pinned():
    pinned = Path(__file__).with_name("public_names.txt").read_text("utf-8").splitlines()
    current = list(public_lines())
    # An argument that was required may become optional.
    honoured = {*current, *(re.sub(r" = .*\)", ")", line) for line in current)}
    assert sorted(set(pinned) - honoured) == [], "these were promised, and are gone or changed"


if __name__ == "__main__":
    print("\n".join(public_lines()))
