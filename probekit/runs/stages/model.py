"""[model]: a fresh network by kind, a checkpoint, or the user's own code."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import probekit
from probekit.errors import ProbekitError, require_choice
from probekit.models.checkpoints.loading import build_from_file, load
from probekit.models.recurrent import layer_names, recurrent
from probekit.models.torch_state import seeded
from probekit.models.transformer.config import TransformerConfig
from probekit.runs.made_from import note_model
from probekit.runs.stage import Options, Run, absolute, keyword_options

if TYPE_CHECKING:
    from probekit.models.model import Model

_OTHER_KINDS = ("transformer", "load", "python", "exact_tracker")
_SET_BY_THE_PROCESS = ("d_vocab", "d_vocab_out")


def resolve(options: Options, base: Path, section: str = "model") -> Options:
    kind = options.pop("kind", "load" if options.keys() & {"path", "name"} else "transformer")
    require_choice("kind of model", kind, [*_OTHER_KINDS, *layer_names.LAYERS])
    if kind == "transformer":
        seed = {key: options.pop(key) for key in options.keys() & {"seed"}}
        config = TransformerConfig.checked(dict.fromkeys(_SET_BY_THE_PROCESS, 2) | options)
        defaults = config.model_dump(mode="json", include=set(_SIZES))
        return {"kind": kind} | defaults | options | seed
    if kind == "load":
        if ("path" in options) == ("name" in options):
            raise ProbekitError(f"[{section}] needs a checkpoint's path, or a Hugging Face name.")
        options = keyword_options(load, options, section, skip=1, extra=("path", "name"))
    elif kind == "python":
        if "path" not in options:
            raise ProbekitError(f"[{section}] needs the path of the Python file that builds it.")
        options = keyword_options(
            build_from_file, options, section, skip=1, extra=("path", "function")
        )
        options.setdefault("function", "build")
    elif kind == "exact_tracker":
        options = keyword_options(probekit.exact_tracker, options, section, skip=1)
    else:  # the layer checks its own options when it is built
        options = keyword_options(recurrent, options, section, skip=2, extra=list(options))
    for key in ("path", "config"):
        if key in options and not isinstance(options[key], dict):
            options[key] = absolute(options[key], base)
    return {"kind": kind} | options


_SIZES = ("n_ctx", "n_layers", "d_model", "n_heads", "d_head", "d_mlp", "act_fn", "attn_only")


def build(run: Run, options: Options) -> Model:
    options = dict(options)
    kind = options.pop("kind")
    if kind == "load":
        return load(options.pop("path", None) or options.pop("name"), **options)
    if kind == "python":
        with seeded(run.task["seed"]):  # training resumes only from the same initial weights
            return build_from_file(f"{options.pop('path')}:{options.pop('function')}", **options)
    if kind in _OTHER_KINDS:
        return run.call(getattr(probekit, kind), run.process, **options)
    return run.call(recurrent, run.process, kind, **options)


def execute(run: Run, options: Options) -> None:
    run.model = build(run, options)
    note_model(run, "model", run.model)
