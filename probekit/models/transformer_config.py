"""The architectures that the transformer adapter computes, under transformer-lens's names."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from probekit.errors import ProbekitError, unknown

MAX_PARAMETERS = 2_000_000_000
MAX_CONTEXT = 16_384  # transformer-lens keeps a square mask of this size for each layer


class TransformerConfig(BaseModel):
    """Checked here because transformer-lens lets a misspelled key or value pass silently."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    d_vocab: PositiveInt
    d_vocab_out: PositiveInt
    n_ctx: int = Field(10, gt=0, le=MAX_CONTEXT)
    n_layers: int = Field(4, gt=0, le=256)
    d_model: PositiveInt = 64
    n_heads: PositiveInt = 4
    d_head: PositiveInt = 8
    d_mlp: PositiveInt = 256
    act_fn: Literal["relu", "gelu", "gelu_new", "silu", "solu", "solu_ln"] = "relu"
    normalization_type: Literal["LN", "LNPre", "RMS", "RMSPre"] | None = "LN"
    positional_embedding_type: Literal["standard", "shortformer", "rotary"] = "standard"
    eps: float = Field(1e-5, gt=0, allow_inf_nan=False)
    attn_only: bool = False

    @classmethod
    def checked(cls, options: dict[str, Any]) -> Self:
        try:
            config = cls(**options)
        except ValidationError as error:
            problem = error.errors()[0]
            key = str(problem["loc"][0])
            if problem["type"] == "extra_forbidden":
                raise unknown("transformer option", key, cls.model_fields) from None
            raise ProbekitError(
                f"The transformer option {key} cannot be {problem['input']!r}. {problem['msg']}."
            ) from None
        per_layer = 4 * config.n_heads * config.d_head + 3 * config.d_mlp
        outer = config.d_vocab + config.d_vocab_out + config.n_ctx
        size = config.d_model * (config.n_layers * per_layer + outer)
        if size > MAX_PARAMETERS:
            raise ProbekitError(
                f"This transformer would have about {size:,} parameters, past the limit of "
                f"{MAX_PARAMETERS:,}. Check its sizes."
            )
        return config
