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
from probekit.models.checkpoints.config_files import config_files_beside, read_config_file
from probekit.models.checkpoints.containers import dicts_in
from probekit.models.checkpoints.torch_files import Pickled
from probekit.models.transformer.config import TransformerConfig

_SWITCHES = {
    "attn_only", "gated_mlp", "parallel_attn_mlp", "final_rms", "scale_attn_by_inverse_layer_idx",
    "use_attn_scale", "use_local_attn", "rotary_adjacent_pairs", "post_embedding_ln",
}  # fmt: skip
_COMPUTED = {*TransformerConfig.model_fields, *_SWITCHES}
_SIZES = {key for key in _COMPUTED if key.startswith(("n_", "d_"))}
_ARGUMENT = "config="

# Not computed, so each must be off: None, False or not above 0.
_UNSUPPORTED = {
    "use_qk_norm", "use_normalization_before_and_after", "attn_scores_soft_cap", "num_experts",
    "output_logits_soft_cap", "experts_per_token", "load_in_4bit", "quantization_method",
    "use_NTK_by_parts_rope", "use_yarn_rope", "use_dynamic_ntk_rope", "rotary_base_local",
    "rope_scaling", "rotary_scaling_factor", "use_logn_attn", "use_attention_sinks", "clip_qkv",
    "relative_attention_max_distance", "relative_attention_num_buckets",
}  # fmt: skip

# A dict with any of these is a model's config. An optimiser's has an eps too.
_MARKS = (_COMPUTED | _UNSUPPORTED) - {"eps", "window_size"}

# Hooks, initialisation, provenance, and the settings of options that are off.
_INERT = re.compile(
    r"model_name|use_attn_result|use_split_qkv_input|use_hook_\w+|use_attn_in|n_params|n_devices"
    r"|ungroup_grouped_query_attention|original_architecture|from_checkpoint|tokenizer_\w+"
    r"|init_mode|init_weights|initializer_range|default_prepend_bos|trust_remote_code|dtype"
    r"|decoder_start_token_id|tie_word_embeddings|NTK_\w+|yarn_\w+|norm_topk_prob|\w*dropout\w*"
    r"|uses_rms_norm|layer_norm_folding|train_seq_length|_target_|_wandb|wandb_version"
    r"|\w*(grad|clip)\w*_norm|\w*data_parallel"
)
_TRAINING = re.compile(
    r"(^|_)(seed|device|lr|learning|optimi[sz]er|optim|batch|epochs?|steps?|iters?|iteration|decay"
    r"|momentum|warmup|scheduler?|betas?\d?|grad|loss|log|eval|save|wandb|checkpoint|dir|path|name"
    r"|verbose|workers|process|history|seq_len)($|_)"
)
_ARCHITECTURAL = re.compile(
    r"attn|attention|(^|_)(act|activation|nonlinearity|\w*norm\w*|ln|rms|rope|rotary|alibi|mlp|pos"
    r"|positional|causal|bidirectional|parallel|window|softcap|soft_cap|experts?|residual)($|_)"
)


class Options(NamedTuple):
    values: dict[str, Any]
    origins: dict[str, str]  # where each value was found, as a message would say it
    assumptions: list[str]


class _Table(NamedTuple):
    origin: str
    config: dict[str, Any]
    is_main: bool = True  # False if it may describe something else, such as a probe or the data


def gather_options(path: Path, saved: Any, passed: Any) -> Options:
    """The options that the configs state. What the user passed stands above what was found."""
    found = _tables(f"the config in {path.name}", saved)
    unused: list[_Table] = []
    if not isinstance(passed, str | Path) and not any(_is_whole(t.config) for t in found):
        likeliest, unused = _beside(path)
        found += likeliest
    given = _passed(passed)
    overridden = {key for table in given for key in table.config}
    options = Options({}, {}, [])
    for origin, config, _ in found:
        kept = {key: value for key, value in config.items() if key not in overridden}
        _add(options, origin, kept, strict=_is_whole(config))
    for origin, config, _ in given:
        _add(options, origin, config, strict=_is_whole(config) or isinstance(passed, Mapping))
    if doubtful := _doubtful(options, found + given):
        options.assumptions.append(
            f"These were taken to be the transformer's options, and not something else's: "
            f"{'; '.join(doubtful)}. Pass config= if any is not."
        )
    if differing := _differing(options.values, unused, overridden):
        options.assumptions.append(
            f"Only the likeliest config file was used, and others differ: {'; '.join(differing)}. "
            "Pass config= if one of those is the model's."
        )
    return options


def _doubtful(options: Options, tables: list[_Table]) -> list[str]:
    """The options that no weight can confirm, and that no table surely the model's states."""
    sure = set(_SIZES)
    for origin, config, is_main in tables:
        if origin == _ARGUMENT or _is_whole(config):
            sure |= config.keys()
        elif is_main:
            sure |= config.keys() - {"eps"}  # optimisers and processes have one too
    return [
        f"{key}={value!r} in {options.origins[key]}"
        for key, value in options.values.items()
        if key not in sure and (key, value) != ("eps", 1e-5)
    ]


def _tables(origin: str, saved: Any) -> list[_Table]:
    found = [(place, config) for place, config in dicts_in(saved) if _MARKS & config.keys()]
    if len(found) == 1:
        return [_Table(origin, found[0][1])]
    return [
        _Table(f"{origin} under {place!r}" if place else origin, config, "n_layers" in config)
        for place, config in found
    ]


def _differing(used: dict[str, Any], unused: list[_Table], overridden: set[str]) -> list[str]:
    """What other files say otherwise, of the options that the weights cannot show."""
    return [
        f"{key}={_shown(value)} in {origin}"
        for origin, config, _ in unused
        for key, value in config.items()
        if key in _MARKS - _SIZES - overridden
        and (value != used[key] if key in used else not _is_off(key, value))
    ]


def _beside(path: Path) -> tuple[list[_Table], list[_Table]]:
    """The tables of the likeliest file, and those of the others unless it is surely the one."""
    files = iter(config_files_beside(path))
    for file in files:
        if tables := _tables(str(file), read_config_file(file)):
            break
    else:
        return [], []
    others = []
    is_its_own = file.stem in (path.stem, f"{path.stem}_config", f"{path.stem}.config")
    if not is_its_own and not any(_is_whole(table.config) for table in tables):
        for file in files:
            with suppress(ProbekitError):  # it need not be a config at all
                others += _tables(str(file), read_config_file(file))
    return tables, others


def _passed(config: Any) -> list[_Table]:
    if config is None:
        return []
    if isinstance(config, str | Path):
        saved = read_config_file(Path(config))
        tables = _tables(str(config), saved)
        if not tables and not (isinstance(saved, dict) and _COMPUTED & saved.keys()):
            raise ProbekitError(
                f"{config} has none of HookedTransformerConfig's options, such as act_fn. "
                "Check that it is the model's config."
            )
        return tables or [_Table(str(config), saved)]
    if not isinstance(config, Mapping) and not hasattr(config, "n_layers"):
        raise ProbekitError(
            f"config must be a dict, or a JSON, TOML or YAML file, got {type(config).__name__}."
        )
    if hasattr(config, "to_dict"):  # ml_collections keeps its keys out of vars()
        config = config.to_dict()
    return [_Table(_ARGUMENT, dict(config if isinstance(config, Mapping) else vars(config)))]


def _is_whole(config: dict[str, Any]) -> bool:
    """Whether it is a whole HookedTransformerConfig, in which every key is an option."""
    return {"use_attn_result", "init_mode", "parallel_attn_mlp"} <= config.keys()


def _add(options: Options, origin: str, config: dict[str, Any], strict: bool) -> None:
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
                    "compute. Build the model yourself and pass it to wrap()."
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
    if not isinstance(value, int | float):
        return value is None
    return value == 1 if key == "rotary_scaling_factor" else value <= 0


def _add_computed(options: Options, origin: str, key: str, value: Any) -> None:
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
    is_short = isinstance(value, int | float | str | Pickled)
    return repr(value)[:80] if is_short else f"a {type(value).__name__}"
