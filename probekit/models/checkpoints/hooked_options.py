"""Gathers a HookedTransformer's config from the file, from beside it and from the user.

An option is either computed, known to change nothing, or refused. None is passed over in silence.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from probekit.errors import ProbekitError
from probekit.models.checkpoints.config_files import (
    config_files_beside,
    is_named_after,
    read_config_file,
)
from probekit.models.checkpoints.containers import USE_WRAP, tables_in
from probekit.models.transformer.config import TransformerConfig

_SWITCHES = {
    "attn_only", "gated_mlp", "parallel_attn_mlp", "final_rms", "scale_attn_by_inverse_layer_idx",
    "use_attn_scale", "use_local_attn", "rotary_adjacent_pairs", "post_embedding_ln",
}  # fmt: skip
_COMPUTED = {*TransformerConfig.model_fields, *_SWITCHES}
_SIZES = {key for key in _COMPUTED if key.startswith(("n_", "d_"))}
_ARGUMENT = "config="

# probekit does not compute these, so each must be off: None, False or not above 0.
_UNSUPPORTED = {
    "use_qk_norm", "use_normalization_before_and_after", "attn_scores_soft_cap", "num_experts",
    "output_logits_soft_cap", "experts_per_token", "load_in_4bit", "quantization_method",
    "use_NTK_by_parts_rope", "use_yarn_rope", "use_dynamic_ntk_rope", "rotary_base_local",
    "rope_scaling", "rotary_scaling_factor", "use_logn_attn", "use_attention_sinks", "clip_qkv",
    "relative_attention_max_distance", "relative_attention_num_buckets",
}  # fmt: skip

# A dict with any of these is a model's config. An optimiser's has an eps too.
_MARKS = (_COMPUTED | _UNSUPPORTED) - {"eps", "window_size"}

# These change no output: hooks, initialisation, provenance, and settings of options that are off.
_INERT = re.compile(
    r"model_name|use_attn_result|use_split_qkv_input|use_hook_\w+|use_attn_in|n_params|n_devices"
    r"|ungroup_grouped_query_attention|original_architecture|from_checkpoint|tokenizer_\w+"
    r"|init_mode|init_weights|initializer_range|default_prepend_bos|trust_remote_code|dtype"
    r"|decoder_start_token_id|tie_word_embeddings|NTK_\w+|yarn_\w+|norm_topk_prob|\w*dropout\w*"
    r"|uses_rms_norm|layer_norm_folding|train_seq_length|_target_|_wandb|wandb_version"
    r"|\w*(grad|clip)\w*_norm|\w*data_parallel"
)
# Unknown keys with these words are settings of the training, and are passed over.
_TRAINING = re.compile(
    r"(^|_)(seed|device|lr|learning|optimi[sz]er|optim|batch|epochs?|steps?|iters?|iteration|decay"
    r"|momentum|warmup|scheduler?|betas?\d?|grad|loss|log|eval|save|wandb|checkpoint|dir|path|name"
    r"|verbose|workers|process|history|seq_len)($|_)"
)
# Unknown keys with these words may change what the model computes, and are refused.
_ARCHITECTURAL = re.compile(
    r"attn|attention|(^|_)(act|activation|nonlinearity|\w*norm\w*|ln|rms|rope|rotary|alibi|mlp|pos"
    r"|positional|causal|bidirectional|parallel|window|softcap|soft_cap|experts?|residual)($|_)"
)


class Options(NamedTuple):
    """What the configs say about a HookedTransformer."""

    values: dict[str, Any]
    origins: dict[str, str]  # where each value was found, as a message would say it
    assumptions: list[str]


def gather_options(path: Path, saved: Any, given: Any) -> Options:
    """Return the options in the checkpoint, in the files beside it and in `given`.

    Those that are found must agree with each other, and those that are given stand above them. The
    files beside it are not read if a file is given, or if the checkpoint holds a whole config.
    """
    options = Options({}, {}, [])
    found = _model_tables("the config in the checkpoint", saved, options)
    if not isinstance(given, str | Path) and not any(map(_is_whole, found.values())):
        for file in config_files_beside(path):
            tables = _model_tables(str(file), read_config_file(file), options)
            found |= tables
            if tables and is_named_after(file, path):
                break  # the other files may describe other checkpoints
    own = _given_tables(given, options)
    overridden = {key for table in own.values() for key in table}
    for origin, table in found.items():
        kept = {key: value for key, value in table.items() if key not in overridden}
        _add(options, origin, kept, strict=_is_whole(table))
    for origin, table in own.items():
        _add(options, origin, table, strict=_is_whole(table) or isinstance(given, Mapping))
    eps, origin = options.values.get("eps", 1e-5), options.origins.get("eps", "")
    if eps != 1e-5 and origin != _ARGUMENT and not _is_whole((found | own)[origin]):
        options.assumptions.append(
            f"eps={eps!r} in {origin} was taken to be that of the norms. Pass "
            "config={'eps': 1e-5} if it is the optimiser's."
        )
    return options


def _model_tables(origin: str, saved: Any, options: Options) -> dict[str, dict[str, Any]]:
    """Return a file's tables of options, by where each is: those with n_layers, if any has it."""
    found = {place: table for place, table in tables_in(saved) if _MARKS & table.keys()}
    models = {place: table for place, table in found.items() if "n_layers" in table} or found
    if others := ", ".join(repr(place) for place in found if place not in models):
        options.assumptions.append(
            f"The options under {others} in {origin} were taken to be something else's, since "
            "they have no n_layers. Pass config= if they are the model's."
        )
    if len(found) == 1:
        return {origin: next(iter(found.values()))}
    return {f"{origin} under {place!r}": table for place, table in models.items()}


def _given_tables(config: Any, options: Options) -> dict[str, dict[str, Any]]:
    """Return the tables of the `config` argument: a file, a dict or a config object."""
    if config is None:
        return {}
    if isinstance(config, str | Path):
        saved = read_config_file(Path(config))
        tables = _model_tables(str(config), saved, options)
        if not tables and not (isinstance(saved, dict) and _COMPUTED & saved.keys()):
            raise ProbekitError(
                f"{config} has none of HookedTransformerConfig's options, such as act_fn. "
                "Check that it is the model's config."
            )
        return tables or {str(config): saved}
    if not isinstance(config, Mapping) and not hasattr(config, "n_layers"):
        raise ProbekitError(
            f"config must be a dict, or a JSON, TOML or YAML file, got {type(config).__name__}."
        )
    if hasattr(config, "to_dict"):  # ml_collections keeps its keys out of vars()
        config = config.to_dict()
    return {_ARGUMENT: dict(config if isinstance(config, Mapping) else vars(config))}


def _is_whole(config: dict[str, Any]) -> bool:
    """Return whether a table is a whole HookedTransformerConfig, whose every key is an option."""
    return {"use_attn_result", "init_mode", "parallel_attn_mlp"} <= config.keys()


def _add(options: Options, origin: str, config: dict[str, Any], strict: bool) -> None:
    """Add a table's options. With `strict`, an unknown key is refused unless it is training's."""
    unread = []
    for key, raw in config.items():
        key, value = str(key), raw.item() if isinstance(raw, np.generic) else raw
        if key in _COMPUTED | _UNSUPPORTED and isinstance(value, str) and "${" in value:
            raise ProbekitError(
                f"{origin} has {key}={_shown(value)}, which only Hydra can work out. Give its "
                f"value with config={{{key!r}: ...}}."
            )
        if key in _COMPUTED:
            _add_computed(options, origin, key, value)
        elif key in _UNSUPPORTED:
            if isinstance(value, str) and key != "quantization_method":
                raise ProbekitError(f"{origin} has {key}={_shown(value)}. Remove the quotes.")
            if not _is_off(key, value):
                raise ProbekitError(
                    f"{origin} sets {key}={_shown(value)}, which probekit's transformer does not "
                    f"compute. {USE_WRAP}"
                )
        elif value is not None and not _INERT.fullmatch(key):
            nearest = get_close_matches(key.lower()[:100], sorted(_COMPUTED), n=1, cutoff=0.8)
            # A size under another name does no harm, since the weights show every size.
            is_near = nearest and nearest[0] not in _SIZES
            architectural = is_near or _ARCHITECTURAL.search(key.lower())
            if not architectural and _TRAINING.search(key):
                continue
            if architectural or strict:
                hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
                raise ProbekitError(
                    f"{origin} has the unknown option {key!r}.{hint} If it does not change what "
                    f"the model computes, remove it or pass config={{{key!r}: None}}."
                )
            if not isinstance(value, dict | Tensor):
                unread.append(key)
    if unread:
        options.assumptions.append(
            f"These keys of {origin} were taken not to affect the model: {', '.join(unread[:20])}."
        )


def _is_off(key: str, value: Any) -> bool:
    """Return whether an unsupported option has the value at which it changes nothing."""
    if not isinstance(value, int | float):
        return value is None
    return value == 1 if key == "rotary_scaling_factor" else value <= 0


def _add_computed(options: Options, origin: str, key: str, value: Any) -> None:
    """Add an option that probekit computes, unless its type is wrong or another table differs."""
    if key in ("eps", "attn_scale", "rotary_base") and isinstance(value, str):
        with suppress(ValueError):
            value = float(value)  # PyYAML gave the training script 1e-5 as text
    is_unset = value is None or (isinstance(value, int | float) and value == -1)
    if is_unset and key != "normalization_type":
        return  # HookedTransformerConfig's two ways to say "work it out"
    if key in _SWITCHES:
        expected, fits = "true or false", isinstance(value, int) and value in (0, 1)
    elif key == "attn_types":
        expected = 'a list of "global" and "local"'
        fits = isinstance(value, list | tuple) and all(x in ("global", "local") for x in value)
    else:
        expected, fits = "a number or a name", type(value) in (int, float, str, type(None))
    if not fits:
        raise ProbekitError(
            f"{origin} has {key}={_shown(value)}, where {expected} is expected. Give its value "
            f"with config={{{key!r}: ...}}."
        )
    if key in options.values and options.values[key] != value:
        raise ProbekitError(
            f"{key} is {options.values[key]!r} in {options.origins[key]} but {value!r} in "
            f"{origin}. Say which is right with config={{{key!r}: ...}}."
        )
    options.values[key], options.origins[key] = value, origin


def _shown(value: Any) -> str:
    is_short = isinstance(value, int | float | str)
    return repr(value)[:80] if is_short else f"a {type(value).__name__}"
