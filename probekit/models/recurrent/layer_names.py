"""The layers by name, and the options that each takes."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from probekit.errors import ProbekitError, require_choice
from probekit.migrations import EARLIER_LAYERS, TODAYS_FORM
from probekit.models.recurrent import delta, dense, diagonal, mamba
from probekit.models.recurrent.layer import RecurrentLayer

LAYERS: dict[str, type[RecurrentLayer]] = {
    "linear": dense.Linear,
    "tanh": dense.Tanh,
    "token_gated": dense.TokenGated,
    "state_gated": dense.StateGated,
    "gru": dense.GRU,
    "lstm": dense.LSTM,
    "mamba": mamba.Mamba,
    "negative_mamba": mamba.NegativeMamba,
    "mamba3": mamba.Mamba3,
    "aussm": diagonal.AUSSM,
    "simple_aussm": diagonal.SimpleAUSSM,
    "s4d": diagonal.S4D,
    "deltanet": delta.DeltaNet,
    "deltaproduct": delta.DeltaProduct,
    "pd_ssm": diagonal.PDSSM,
}
CHUNG_LAYERS = [LAYERS[name] for name in EARLIER_LAYERS]  # the nine of Chung et al. (2026)

# Each built-in layer, by the name that it has in a checkpoint.
_SAVED_AS = {
    **{name + TODAYS_FORM if name in EARLIER_LAYERS else name: LAYERS[name] for name in LAYERS},
    "rotation": diagonal.Rotation,
}
_CUSTOM = "custom:"


def layer_class(layer: object) -> type[RecurrentLayer]:
    """Return the class of a layer that is given by its name or as a class."""
    if isinstance(layer, type) and issubclass(layer, RecurrentLayer):
        return layer
    if not isinstance(layer, str):
        raise ProbekitError(
            f"layer must be a name such as 'gru', or a subclass of RecurrentLayer (the class "
            f"itself), got a {type(layer).__name__}."
        )
    require_choice("layer", layer, LAYERS)
    return LAYERS[layer]


def saved_name(layer: type[RecurrentLayer]) -> str:
    """Return the name by which a checkpoint records a layer."""
    built_in = (name for name, known in _SAVED_AS.items() if known is layer)
    return next(built_in, _CUSTOM + layer.__name__)


def shown_name(layer: type[RecurrentLayer]) -> str:
    """Return the name by which messages and reports refer to a layer."""
    return saved_name(layer).removeprefix(_CUSTOM).removesuffix(TODAYS_FORM)


def saved_class(name: str) -> type[RecurrentLayer]:
    """Return the layer that a checkpoint names. A user's must be defined: nothing is imported."""
    if not name.startswith(_CUSTOM):
        require_choice("layer", name, _SAVED_AS)
        return _SAVED_AS[name]
    found = [layer for layer in _subclasses(RecurrentLayer) if saved_name(layer) == name]
    if not found:
        raise ProbekitError(
            f"This model uses your own layer {name.removeprefix(_CUSTOM)!r}. Define or import "
            "that class, then load again."
        )
    return found[-1]  # the latest, where a notebook cell was run twice


def _subclasses(parent: type[RecurrentLayer]) -> Iterator[type[RecurrentLayer]]:
    for child in parent.__subclasses__():
        yield child
        yield from _subclasses(child)


def check_options(layer: type[RecurrentLayer], options: Mapping[str, Any]) -> None:
    """Refuse an option that the layer does not take, or a switch that is not true or false."""
    own = list(inspect.signature(layer).parameters.values())[2:]
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in own):
        return
    known = ["n_layers", "d_model", "d_state", *(parameter.name for parameter in own)]
    if "nonlinearity" in options and "nonlinearity" not in known:
        raise ProbekitError(
            f"The {shown_name(layer)} layer has no choice of nonlinearity. Use 'linear', "
            "'token_gated' or 'state_gated'."
        )
    for name in options:
        require_choice(f"option of the {shown_name(layer)} layer", name, known)
    for parameter in own:
        if parameter.annotation is bool and not isinstance(options.get(parameter.name, True), bool):
            raise ProbekitError(f"{parameter.name} must be true or false.")
