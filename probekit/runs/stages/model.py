"""[model]: a fresh network by kind, a checkpoint, or the user's own code."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import probekit
from probekit.errors import ProbekitError, require_choice
from probekit.models.checkpoints.loading import build_from_file, load, load_quietly
from probekit.models.fingerprint import fingerprint
from probekit.models.recurrent import layer_names, recurrent
from probekit.models.torch_state import seeded
from probekit.models.transformer.config import TransformerConfig
from probekit.runs.stage import Options, Run, absolute, checked_options, keys_of, taken_out

if TYPE_CHECKING:
    from probekit.models.model import Model

_OTHER_KINDS = ("transformer", "load", "python", "exact_tracker")
_SET_BY_THE_PROCESS = ("d_vocab", "d_vocab_out")
_SIZES = ("n_ctx", "n_layers", "d_model", "n_heads", "d_head", "d_mlp", "act_fn", "attn_only")


def resolve(options: Options, base: Path, section: str = "model") -> Options:
    kind = options.pop("kind", "load" if options.keys() & {"path", "name"} else "transformer")
    require_choice("kind of model", kind, [*_OTHER_KINDS, *layer_names.LAYERS])
    if kind == "transformer":
        seed = taken_out(options, ["seed"])
        config = TransformerConfig.checked(dict.fromkeys(_SET_BY_THE_PROCESS, 2) | options)
        defaults = config.model_dump(mode="json", include=set(_SIZES))
        return {"kind": kind} | defaults | options | seed
    if kind == "load":
        if ("path" in options) == ("name" in options):
            raise ProbekitError(f"[{section}] needs a checkpoint's path, or a Hugging Face name.")
        options = checked_options(options, section, keys_of(load, 1), ("path", "name"))
    elif kind == "python":
        if "path" not in options:
            raise ProbekitError(f"[{section}] needs the path of the Python file that builds it.")
        keys = keys_of(build_from_file, 1)
        options = checked_options(options, section, keys, ("path", "function"))
        options.setdefault("function", "build")
    elif kind == "exact_tracker":
        options = checked_options(options, section, keys_of(probekit.exact_tracker, 1))
    else:  # the layer checks its own options when it is built
        options = checked_options(options, section, keys_of(recurrent, 2), list(options))
    for key in ("path", "config"):
        if key in options and not isinstance(options[key], dict):
            options[key] = absolute(options[key], base)
    return {"kind": kind} | options


def execute(run: Run, /, **options: Any) -> None:
    run.model = build(run, options, run.task["seed"], "model")


def build(run: Run, options: Options, seed: int, section: str) -> Model:
    """Make the model that `section` describes. If it is from outside, note what it computes."""
    options = dict(options)
    if options["kind"] in ("load", "python"):
        model = from_outside(options, seed)
        run.notes += model.assumptions_for(texts="texts" in run.task)
        if run.folder is not None and section not in run.models_seen:
            run.models_seen[section] = {"seed": seed, "outputs": fingerprint(model)}
        return model
    kind, process = options.pop("kind"), run.needed_process()
    if kind == "exact_tracker":
        return run.call(probekit.exact_tracker, process, **options)
    options.setdefault("seed", seed)
    if kind == "transformer":
        return probekit.transformer(process, **options)
    return recurrent(process, kind, **options)


def from_outside(options: Options, seed: int) -> Model:
    """Open a checkpoint or a Hugging Face model, or run the user's code that builds one."""
    options = dict(options)
    if options.pop("kind") == "load":
        return load_quietly(options.pop("path", None) or options.pop("name"), **options)
    with seeded(seed):  # training resumes only from the same initial weights
        return build_from_file(f"{options.pop('path')}:{options.pop('function')}", **options)
