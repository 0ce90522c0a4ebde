"""Works out a HookedTransformer's architecture: from its weights first, then from its config."""

import math
import re
from typing import Any

import torch
from torch import Tensor

from probekit.errors import ProbekitError
from probekit.models.checkpoints.containers import USE_WRAP
from probekit.models.checkpoints.hooked_options import Options
from probekit.models.transformer.config import TransformerConfig

_SAME_FUNCTION = {"gelu_fast": "gelu_new", "gelu_pytorch_tanh": "gelu_new", "swish": "silu"}
_SIZES = {  # the weight that shows each size, and the names of its axes
    "embed.W_E": ("d_vocab", "d_model"),
    "blocks.0.attn.W_Q": ("n_heads", "d_model", "d_head"),
    "unembed.W_U": ("d_model", "d_vocab_out"),
}


def missing_weight(name: str) -> ProbekitError:
    return ProbekitError(
        f"The weight {name} is missing. Save the model's whole state dict or, if it is not a "
        "HookedTransformer, build it yourself and pass it to wrap()."
    )


class Architecture:
    """Settles each of a checkpoint's options: by its weights, else its config, else the default.

    Attributes:
        config: The architecture as probekit computes it.
        adjacent_pairs: Whether the rotary weights are already in probekit's order.
        assumptions: What neither the weights nor the config said.
    """

    def __init__(self, weights: dict[str, Tensor], options: Options) -> None:
        self._weights, self._options = weights, options
        self._chosen: dict[str, Any] = {}
        self._defaults: list[str] = []
        self.assumptions = list(options.assumptions)
        self.adjacent_pairs = True
        self._sizes()
        self._norms()
        self._mlp()
        self._positions()
        self._attention()
        self.config = TransformerConfig.checked(self._chosen)
        if self.config.positional_embedding_type == "rotary":
            self._rotary()
        if self._defaults:
            self.assumptions.append(
                "Neither the weights nor a config gave these, so HookedTransformer's defaults "
                f"were assumed: {', '.join(self._defaults)}. Pass config= if any differs."
            )

    def _shown(self, key: str, value: Any) -> Any:
        """Return the value that the weights show for an option. Refuse a config that differs."""
        if self._options.values.get(key, value) != value:
            raise self._contradiction(key, f"show {value!r}")
        return value

    def _contradiction(self, key: str, evidence: str) -> ProbekitError:
        return ProbekitError(
            f"{self._options.origins[key]} has {key}={self._options.values[key]!r}, but the "
            f"weights {evidence}. Check that it is this checkpoint's config."
        )

    def _stated(self, key: str, default: Any) -> Any:
        """Return the config's value of an option that no weight shows, or record the default."""
        if key not in self._options.values:
            self._defaults.append(f"{key}={default!r}")
        return self._options.values.get(key, default)

    def _has(self, pattern: str) -> bool:
        return any(re.fullmatch(pattern, name) for name in self._weights)

    def _shape(self, name: str, n_axes: int) -> torch.Size:
        if name not in self._weights:
            raise missing_weight(name)
        shape = self._weights[name].shape
        if len(shape) != n_axes:
            raise ProbekitError(
                f"{name} has shape {tuple(shape)}, where HookedTransformer's has {n_axes} axes. "
                f"{USE_WRAP}"
            )
        return shape

    def _sizes(self) -> None:
        shapes = {name: tuple(self._shape(name, len(axes))) for name, axes in _SIZES.items()}
        if len({shapes[name][axes.index("d_model")] for name, axes in _SIZES.items()}) > 1:
            raise ProbekitError(
                f"Its weights have HookedTransformer's names but another layout ({shapes}), so it "
                f"is another architecture. {USE_WRAP}"
            )
        for name, axes in _SIZES.items():
            for key, size in zip(axes, shapes[name], strict=True):
                self._chosen[key] = self._shown(key, size)
        matches = (re.match(r"blocks\.(\d{1,9})\.", name) for name in self._weights)
        layers = 1 + max(int(match[1]) for match in matches if match)
        self._chosen["n_layers"] = self._shown("n_layers", layers)
        keys_name = "blocks.0.attn._W_K" if self._has(r".*attn\._W_K") else "blocks.0.attn.W_K"
        shared = self._shown("n_key_value_heads", self._shape(keys_name, 3)[0])
        self._chosen["n_key_value_heads"] = None if shared == self._chosen["n_heads"] else shared

    def _norms(self) -> None:
        stated = self._options.values.get("normalization_type", "")
        final_rms = self._options.values.get("final_rms", False)
        if self._has(r"blocks\.\d+\.ln[12]\.[wb]|ln_final\.[wb]"):
            has_bias = self._has(r"blocks\.\d+\.ln[12]\.b|ln_final\.b")
            kind = self._shown("normalization_type", "LN" if has_bias else "RMS")
            if kind == "LN":
                if self._options.values.get("final_rms") is False:
                    self._shape("ln_final.b", 1)
                final_rms = self._shown("final_rms", "ln_final.b" not in self._weights)
        else:
            kind = f"{stated or 'LN'}Pre" if stated in ("", "LN", "RMS") else stated
            if kind != stated:
                self.assumptions.append(
                    f"The norms have no weights, so normalization_type was taken to be {kind!r}, "
                    "as after folding. Pass config= if it is None or another."
                )
            if kind == "LNPre":
                final_rms = self._stated("final_rms", False)
        self._chosen |= {"normalization_type": kind, "final_rms": bool(kind and final_rms)}
        embedding_norm = self._shown("post_embedding_ln", self._has(r"embed\.ln\.[wb]"))
        if kind is not None or embedding_norm or self._options.values.get("act_fn") == "solu_ln":
            self._chosen["eps"] = self._stated("eps", 1e-5)

    def _mlp(self) -> None:
        self._chosen["attn_only"] = self._shown("attn_only", not self._has(r"blocks\.\d+\.mlp\..*"))
        if self._chosen["attn_only"]:
            return
        gated = self._shown("gated_mlp", self._has(r".*mlp\.W_gate"))
        if self._has(r".*mlp\.ln\.[wb]"):
            activation = self._shown("act_fn", "solu_ln")
        elif (activation := self._options.values.get("act_fn")) is None:
            activation = "silu" if gated else "relu"
            self.assumptions.append(
                f"The weights do not show the activation function, so it was guessed to be "
                f"{activation!r}. Pass config={{'act_fn': ...}} if it is another."
            )
        self._chosen |= {
            "d_mlp": self._shown("d_mlp", self._shape("blocks.0.mlp.W_in", 2)[1]),
            "act_fn": _SAME_FUNCTION.get(activation, activation),
            "gated_mlp": gated and activation != "solu_ln",  # which never applied its gate
            "parallel_attn_mlp": self._stated("parallel_attn_mlp", False),
        }

    def _positions(self) -> None:
        key, stated = "positional_embedding_type", self._options.values
        learned = "pos_embed.W_pos" in self._weights
        if self._has(r".*attn\.rotary_(sin|cos)"):
            kind = self._shown(key, "rotary")
        elif learned:
            kind = self._stated(key, "standard")
            if kind == "rotary":
                raise self._contradiction(key, "hold learned positions")
        elif (kind := stated.get(key)) not in ("rotary", "alibi"):
            raise missing_weight("pos_embed.W_pos")
        self._chosen[key] = kind
        tables = self._buffers("mask") or self._buffers("rotary_sin")
        if learned:
            self._chosen["n_ctx"] = self._shown("n_ctx", self._shape("pos_embed.W_pos", 2)[0])
        elif tables or "n_ctx" in stated:  # no weight depends on it, so the config may raise it
            self._chosen["n_ctx"] = stated["n_ctx"] if "n_ctx" in stated else len(tables[0])
        else:
            raise ProbekitError("The weights do not show n_ctx. Pass config={'n_ctx': ...}.")

    def _buffers(self, name: str) -> list[Tensor]:
        """Return each layer's attention table of this name, or none if the file has none."""
        pattern = rf"blocks\.\d+\.attn\.{name}"
        if not any(re.fullmatch(pattern, key) and x.numel() for key, x in self._weights.items()):
            return []
        names = (f"blocks.{layer}.attn.{name}" for layer in range(self._chosen["n_layers"]))
        if len({self._shape(key, 2) for key in names}) > 1:
            raise ProbekitError(f"Its layers have attn.{name} tables of different sizes.")
        return [self._weights[f"blocks.{i}.attn.{name}"] for i in range(self._chosen["n_layers"])]

    def _attention(self) -> None:
        stated = self._options.values
        scaled = self._stated("use_attn_scale", True)
        inverse = "scale_attn_by_inverse_layer_idx"
        self._chosen |= {
            "attn_scale": stated.get("attn_scale") if scaled else 1.0,
            inverse: self._stated(inverse, False),
            "attention_dir": self._stated("attention_dir", "causal"),
        }
        if self._chosen["attention_dir"] != "causal":
            return  # HookedTransformer applied no mask then, not even a local one
        masks = self._buffers("mask")
        if not masks:
            if self._stated("use_local_attn", False):
                self._local(stated.get("attn_types") or ["local"], stated.get("window_size"))
            return
        windows = [_window(mask, layer) for layer, mask in enumerate(masks)]
        sizes = set(windows) - {None}
        if len(sizes) > 1:
            raise ProbekitError("The attention masks have several window sizes. Use wrap().")
        if sizes:
            self._shown("use_local_attn", True)
            kinds = ["global" if window is None else "local" for window in windows]
            if list(stated.get("attn_types", kinds))[: len(kinds)] != kinds:
                raise self._contradiction("attn_types", f"show {kinds}")
            self._local(kinds, self._shown("window_size", sizes.pop()))
        elif stated.get("use_local_attn"):
            self._local(stated.get("attn_types") or [], stated.get("window_size"))
            size = self._chosen.get("window_size")
            if isinstance(size, int | float) and size < len(masks[0]):
                raise self._contradiction("use_local_attn", "hold no local mask")

    def _local(self, kinds: Any, size: Any) -> None:
        kinds = list(kinds)[: self._chosen["n_layers"]]
        if "local" in kinds:
            self._chosen |= {"attn_types": kinds, "window_size": size}

    def _rotary(self) -> None:
        sines = self._buffers("rotary_sin")
        if not sines:
            self.adjacent_pairs = bool(self._stated("rotary_adjacent_pairs", False))
            self._chosen["rotary_dim"] = self._stated("rotary_dim", self.config.d_head)
            self._chosen["rotary_base"] = self._stated("rotary_base", 10_000)
            self.config = TransformerConfig.checked(self._chosen)
            return
        stated = self._options.values
        self._chosen["rotary_dim"] = self._shown("rotary_dim", sines[0].shape[1])
        orders = [stated["rotary_adjacent_pairs"]] if "rotary_adjacent_pairs" in stated else [0, 1]
        bases = [stated["rotary_base"]] if "rotary_base" in stated else _likely_bases(sines[0])
        for base in bases:
            self.config = TransformerConfig.checked(self._chosen | {"rotary_base": base})
            for adjacent in orders:
                if all(_is_table_of(table, self.config, adjacent) for table in sines):
                    self.adjacent_pairs = bool(adjacent)
                    return
        raise ProbekitError(
            "The rotary tables in the weights do not match rotary_base and rotary_adjacent_pairs, "
            "or are rescaled. Pass the right values in config=, or use wrap()."
        )


def _window(mask: Tensor, layer: int) -> int | None:
    """Return the window size of a causal mask, or None if it sees every earlier token."""
    allowed = mask.bool()
    size = int(allowed[-1].sum())
    if not size or not torch.equal(allowed, torch.ones_like(allowed).tril().triu(1 - size)):
        raise ProbekitError(
            f"blocks.{layer}.attn.mask is neither causal nor a local window. Build the model "
            "yourself and pass it to wrap()."
        )
    return size if size < len(mask) else None


def _likely_bases(sines: Tensor) -> list[float]:
    """Return the rotary bases to try: the default, then the table's own, to ever more digits.

    At position 1 the last pair of a width w has turned by base^(-(w - 2)/w).
    """
    width = sines.shape[1]
    slowest = float(sines[min(1, len(sines) - 1), -1])  # last in either order of the pairs
    if width <= 2 or not 1e-12 < slowest < 0.84:
        return [10_000]
    base = math.asin(slowest) ** (-width / (width - 2))
    return [10_000, *(float(f"{base:.{digits}g}") for digits in range(1, 8))]


def _is_table_of(sines: Tensor, config: TransformerConfig, adjacent: int) -> bool:
    """Return whether the table is sin(position / base^(2i/width)), for each pair i."""
    width = config.rotary_dim or config.d_head
    if sines.shape[1] != width or not sines.is_floating_point():
        return False
    pairs = torch.arange(width // 2, dtype=torch.float64)
    pairs = pairs.repeat_interleave(2) if adjacent else pairs.repeat(2)
    angles = torch.arange(len(sines))[:, None] / config.rotary_base ** (2 * pairs / width)
    # Tables may have been through half precision, whatever they are stored in now.
    halves = (torch.float16, torch.bfloat16)
    rounding = [torch.finfo(t).eps for t in halves if torch.equal(sines.to(t).to(sines), sines)]
    allowed = max(rounding, default=0) * (angles.sin().abs() + 1e-4) + 1e-6 * angles
    return bool(((sines - angles.sin()).abs() <= allowed).all())
