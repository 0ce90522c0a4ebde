"""Options that several commands share."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

Out = Annotated[Path | None, typer.Option(metavar="DIR", help="The folder for the report.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace what is already there.")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda, cuda:1, ... CUDA where present.")]
Seed = Annotated[int, typer.Option(help="Sets every random choice.")]
Quiet = Annotated[bool, typer.Option("--quiet", help="Show no progress bars.")]
Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a key, as in train.steps=200."),
]
ProcessSpec = Annotated[
    str | None,
    typer.Option("--process", help="mess3, mess3:x=0.15,alpha=0.6, S3, or a process file."),
]
Checkpoint = Annotated[
    str | None,
    typer.Argument(help="A checkpoint, a folder of them, a run folder or a Hugging Face name."),
]
Builder = Annotated[
    str | None,
    typer.Option(metavar="FILE.py:FUNCTION", help="Your own code, which returns the model."),
]
Config = Annotated[
    Path | None, typer.Option(metavar="FILE", help="The checkpoint's config, if it has none.")
]
Causal = Annotated[
    bool, typer.Option(help="--no-causal runs each prefix alone, for a model that looks ahead.")
]
Length = Annotated[int | None, typer.Option(help="The longest prefix.")]
Sites = Annotated[
    list[str] | None,
    typer.Option("--site", "--sites", help="Where to read; repeat it, or use commas."),
]
MaxRows = Annotated[int | None, typer.Option(help="The most prefixes to use.")]
Data = Annotated[Path | None, typer.Option(metavar="FILE", help="Your own sequences.")]
Bos = Annotated[str | None, typer.Option(help="The token that starts every sequence.")]
Column = Annotated[str | None, typer.Option(help="The column or key that holds the tokens.")]
Group = Annotated[
    str | None, typer.Option(help="In a table with a token a row, the column that names sequences.")
]
Unit = Annotated[
    str, typer.Option(help="A token: auto, word, character, line, or text for one long text.")
]
Separator = Annotated[
    str | None, typer.Option(help="What lies between tokens, if not a comma, tab or space.")
]
Labels = Annotated[
    Path | None, typer.Option(metavar="FILE", help="A label for each token, or each row.")
]
LabelColumn = Annotated[
    list[str] | None,
    typer.Option(help="The column or key of the labels, in --labels or else the data; repeat it."),
]
Groups = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="A name for each sequence or row. Each is held out whole."),
]
GroupsColumn = Annotated[
    str | None,
    typer.Option(
        help="The column or key of those names, if not in --groups then beside the labels."
    ),
]
Classes = Annotated[
    bool | None,
    typer.Option(
        "--classes/--quantities", help="What the labels are. By default floats are quantities."
    ),
]
Untrained = Annotated[
    list[Path] | None,
    typer.Option(metavar="FILE", help="An untrained network's checkpoint; repeat it."),
]
UntrainedDraws = Annotated[
    int | None, typer.Option(help="How many untrained networks to make, of each kind.")
]
MaxMemory = Annotated[
    float | None, typer.Option(help="For activations and covariances; 2 by default.")
]
TokenIds = Annotated[
    str | None,
    typer.Option(
        "--token-ids",
        help="The model's token for each symbol: 0,1,2 or ' A, B, C' or a JSON list.",
    ),
]


def listed(repeats: list[str] | None) -> list[str] | None:
    """The values of an option that may be repeated or separated by commas."""
    return [name.strip() for names in repeats for name in names.split(",")] if repeats else None


def given(**options: Any) -> dict[str, Any]:
    """Those that the user set, so that the others keep the function's defaults."""
    return {name: value for name, value in options.items() if value is not None}


def token(text: str | None) -> int | str | None:
    """An id if it is a bare number, else a string for the model's tokenizer."""
    return int(text) if text is not None and text.isdecimal() else text


def tokens(text: str | None) -> list[int | str] | None:
    if text is None:
        return None
    try:
        listed = json.loads(text)
    except ValueError:
        listed = None
    if isinstance(listed, list):
        return listed
    items = text.split(",")
    are_ids = all(item.strip().isdecimal() for item in items)
    return [int(item) if are_ids else item for item in items]  # a string's spaces are part of it
