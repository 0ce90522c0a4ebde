"""The architectures that the transformer adapter computes, under transformer-lens's names."""

import math
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from probekit.errors import ProbekitError, unknown

MAX_PARAMETERS = 2_000_000_000
MAX_LAYERS = 256
MAX_CONTEXT = 16_384
MAX_MASK_BYTES = 2**31  # in transformer-lens, each layer has a mask of n_ctx × n_ctx bytes


class TransformerConfig(BaseModel):
    """The options of the built-in transformer. `checked` makes one from a user's options."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    d_vocab: PositiveInt
    d_vocab_out: PositiveInt
    n_ctx: int = Field(10, gt=0, le=MAX_CONTEXT)
    n_layers: int = Field(4, gt=0, le=MAX_LAYERS)
    d_model: PositiveInt = 64
    n_heads: PositiveInt = 4
    d_head: PositiveInt = 8
    d_mlp: PositiveInt = 256
    act_fn: Literal["relu", "gelu", "gelu_new", "silu", "solu", "solu_ln"] = "relu"
    normalization_type: Literal["LN", "LNPre", "RMS", "RMSPre"] | None = "LN"
    positional_embedding_type: Literal["standard", "shortformer", "rotary", "alibi"] = "standard"
    eps: float = Field(1e-5, gt=0, allow_inf_nan=False)
    attn_only: bool = False
    gated_mlp: bool = False
    parallel_attn_mlp: bool = False
    final_rms: bool = False
    n_key_value_heads: PositiveInt | None = None  # None is n_heads
    attention_dir: Literal["causal", "bidirectional"] = "causal"
    attn_scale: float | None = Field(None, gt=0, allow_inf_nan=False)  # None is √d_head
    scale_attn_by_inverse_layer_idx: bool = False
    attn_types: tuple[Literal["global", "local"], ...] | None = None  # one for each layer
    window_size: int | None = Field(None, gt=0, le=2**31)
    rotary_dim: PositiveInt | None = None  # None is d_head
    rotary_base: float = Field(10_000, gt=0, allow_inf_nan=False)

    @classmethod
    def checked(cls, options: dict[str, Any]) -> Self:
        """Return the config, or refuse a misspelled key or a bad value by name."""
        try:
            config = cls(**options)
        except ValidationError as error:
            problem = error.errors()[0]
            key = str(problem["loc"][0])
            if problem["type"] == "extra_forbidden":
                raise unknown("transformer option", key, cls.model_fields) from None
            if problem["type"] == "missing":
                raise ProbekitError(f"The transformer option {key} is missing.") from None
            raise ProbekitError(
                f"The transformer option {key} cannot be {problem['input']!r}. {problem['msg']}."
            ) from None
        config._check_size()
        config._check_combination()
        return config

    @property
    def n_weights(self) -> int:
        """The entries of its matrices, which are nearly all of its parameters."""
        per_layer = 2 * (self.n_heads + (self.n_key_value_heads or self.n_heads)) * self.d_head
        per_layer += 0 if self.attn_only else (2 + self.gated_mlp) * self.d_mlp
        outer = self.d_vocab + self.d_vocab_out + (self.n_ctx if self.learns_positions else 0)
        return self.d_model * (self.n_layers * per_layer + outer)

    @property
    def learns_positions(self) -> bool:
        return self.positional_embedding_type in ("standard", "shortformer")

    def score_divisor(self, layer: int) -> float:
        """Return what a layer divides the products of its queries and keys by."""
        scale = self.attn_scale or math.sqrt(self.d_head)
        return scale * (layer + 1) if self.scale_attn_by_inverse_layer_idx else scale

    def window(self, layer: int) -> int | None:
        """Return how many positions a layer attends to, its own included, or None for all."""
        return self.window_size if self.attn_types and self.attn_types[layer] == "local" else None

    def _check_size(self) -> None:
        if self.n_weights > MAX_PARAMETERS:
            raise ProbekitError(
                f"This transformer would have about {self.n_weights:,} parameters, past the limit "
                f"of {MAX_PARAMETERS:,}. Check its sizes."
            )
        if self.n_layers * self.n_ctx**2 > MAX_MASK_BYTES:
            raise ProbekitError(
                f"n_layers × n_ctx² is past the limit of {MAX_MASK_BYTES:,}. Lower n_ctx."
            )

    def _check_combination(self) -> None:
        turned, local = self.rotary_dim or self.d_head, "local" in (self.attn_types or ())
        problems = {
            "n_key_value_heads must divide n_heads": self.n_heads % (self.n_key_value_heads or 1),
            "rotary_dim must be even, and at most d_head": (
                self.positional_embedding_type == "rotary" and (turned % 2 or turned > self.d_head)
            ),
            "attn_types must have one entry for each layer": (
                self.attn_types is not None and len(self.attn_types) != self.n_layers
            ),
            'window_size and a "local" layer in attn_types each need the other': (
                local != (self.window_size is not None)
            ),
            "local attention must be causal": local and self.attention_dir != "causal",
            'gated_mlp cannot have act_fn "solu_ln"': self.gated_mlp and self.act_fn == "solu_ln",
            "final_rms needs a normalization_type": self.final_rms and not self.normalization_type,
        }
        for problem, found in problems.items():
            if found:
                raise ProbekitError(f"The transformer's options do not fit together: {problem}.")
