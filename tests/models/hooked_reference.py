"""HookedTransformer's equations on its own weights, in plain float64. No probekit code is used."""

import math

import torch
from torch.nn import functional as F

DEFAULTS = {
    "n_layers": 2, "d_model": 12, "n_ctx": 7, "d_head": 8, "n_heads": 2, "d_mlp": 10, "d_vocab": 3,
    "d_vocab_out": 3, "act_fn": "relu", "eps": 1e-5, "normalization_type": "LN", "attn_only": False,
    "positional_embedding_type": "standard", "attention_dir": "causal", "use_attn_scale": True,
    "attn_scale": math.sqrt(8), "scale_attn_by_inverse_layer_idx": False, "use_local_attn": False,
    "window_size": None, "attn_types": None, "final_rms": False, "parallel_attn_mlp": False,
    "gated_mlp": False, "n_key_value_heads": None, "post_embedding_ln": False, "rotary_dim": 8,
    "rotary_base": 10000, "rotary_adjacent_pairs": False,
}  # fmt: skip

ACTIVATIONS = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_new": lambda x: x / 2 * (1 + torch.tanh((2 / math.pi) ** 0.5 * (x + 0.044715 * x**3))),
    "gelu_fast": lambda x: x / 2 * (1 + torch.tanh(0.7978845608 * x * (1 + 0.044715 * x**2))),
    "silu": lambda x: x * torch.sigmoid(x),
    "solu": lambda x: x * x.softmax(-1),
    "solu_ln": lambda x: x * x.softmax(-1),
}


def forward(weights, config, tokens):
    """The logits, residuals, components and patterns, named as in HookedTransformer's cache."""
    w = {name: x.double() for name, x in weights.items()}
    kind, positions = config["normalization_type"], config["positional_embedding_type"]

    def norm(x, name, kind=kind):
        if kind is None:
            return x
        x = x - x.mean(-1, keepdim=True) if kind.startswith("LN") else x
        x = x / (x.pow(2).mean(-1, keepdim=True) + config["eps"]).sqrt()
        x = x if kind.endswith("Pre") else x * w[f"{name}.w"]
        return x + w[f"{name}.b"] if kind == "LN" else x

    def mlp(x, name):
        act = ACTIVATIONS[config["act_fn"]]
        linear = x @ w[f"{name}.W_in"]
        h = act(x @ w[f"{name}.W_gate"] if config["gated_mlp"] else linear + w[f"{name}.b_in"])
        if config["act_fn"] == "solu_ln":
            h = norm(h, f"{name}.ln", "LN" if kind == "LN" else "LNPre")
        elif config["gated_mlp"]:
            h = h * linear + w[f"{name}.b_in"]
        return h @ w[f"{name}.W_out"] + w[f"{name}.b_out"]

    x, cache = w["embed.W_E"][tokens], {}
    x = norm(x, "embed.ln", "LN") if config["post_embedding_ln"] else x
    placed = w["pos_embed.W_pos"][: tokens.shape[1]] if positions != "rotary" else 0
    cache["hook_embed"] = x
    if positions == "standard":
        x, cache["hook_pos_embed"] = x + placed, placed.expand_as(x)
    for layer in range(config["n_layers"]):
        block = f"blocks.{layer}"
        cache[f"{block}.hook_resid_pre"] = pre = x
        normed = norm(x, f"{block}.ln1")
        asking = normed + placed if positions == "shortformer" else normed
        cache |= _attention(w, config, layer, asking, normed)
        x = x + cache[f"{block}.hook_attn_out"]
        if not config["attn_only"]:
            if not config["parallel_attn_mlp"]:
                cache[f"{block}.hook_resid_mid"] = pre = x
            cache[f"{block}.hook_mlp_out"] = mlp(norm(pre, f"{block}.ln2"), f"{block}.mlp")
            x = x + cache[f"{block}.hook_mlp_out"]
        cache[f"{block}.hook_resid_post"] = x
    x = norm(x, "ln_final", _final_kind(config))
    return cache | {"logits": x @ w["unembed.W_U"] + w["unembed.b_U"]}


def _final_kind(config):
    kind = config["normalization_type"]
    return kind.replace("LN", "RMS") if kind and config["final_rms"] else kind


def _attention(w, config, layer, asking, normed):
    name, heads, length = f"blocks.{layer}.attn", config["n_heads"], asking.shape[1]
    mark = "_" if config["n_key_value_heads"] else ""
    lag = torch.arange(length)[:, None] - torch.arange(length)
    scale = config["attn_scale"] if config["use_attn_scale"] else 1
    scale *= layer + 1 if config["scale_attn_by_inverse_layer_idx"] else 1
    results, patterns = {}, []
    for head in range(heads):
        shared = head // (heads // (config["n_key_value_heads"] or heads))
        q = asking @ w[f"{name}.W_Q"][head] + w[f"{name}.b_Q"][head]
        k = asking @ w[f"{name}.{mark}W_K"][shared] + w[f"{name}.{mark}b_K"][shared]
        v = normed @ w[f"{name}.{mark}W_V"][shared] + w[f"{name}.{mark}b_V"][shared]
        if config["positional_embedding_type"] == "rotary":
            q, k = _rotated(q, config), _rotated(k, config)
        scores = q @ k.mT / scale
        if config["positional_embedding_type"] == "alibi":
            scores = scores - lag.clamp(min=0).double() * 2 ** (-8 * (head + 1) / heads)
        if config["attention_dir"] == "causal":
            scores = scores.masked_fill(~_mask(config, layer)[:length, :length], -math.inf)
        patterns.append(scores.softmax(-1))
        results[f"{name}.hook_result.{head}"] = patterns[-1] @ v @ w[f"{name}.W_O"][head]
    return results | {
        f"blocks.{layer}.hook_attn_out": sum(results.values()) + w[f"{name}.b_O"],
        f"{name}.hook_pattern": torch.stack(patterns, dim=1),
    }


def _mask(config, layer):
    lag = torch.arange(config["n_ctx"])[:, None] - torch.arange(config["n_ctx"])
    local = config["use_local_attn"] and config["attn_types"][layer] == "local"
    return (lag >= 0) & (lag < (config["window_size"] if local else math.inf))


def _pairs(config):
    """The two coordinates of each rotary pair, with its angle at every position."""
    half = config["rotary_dim"] // 2
    for pair in range(half):
        angles = torch.arange(config["n_ctx"]).double() / config["rotary_base"] ** (pair / half)
        adjacent = config["rotary_adjacent_pairs"]
        yield (2 * pair, 2 * pair + 1, angles) if adjacent else (pair, pair + half, angles)


def _rotated(x, config):
    turned = x.clone()
    for i, j, angles in _pairs(config):
        z = torch.complex(x[..., i], x[..., j]) * torch.exp(1j * angles[: x.shape[1]])
        turned[..., i], turned[..., j] = z.real, z.imag
    return turned


def random_checkpoint(seed=0, dtype=torch.float32, **options):
    """A state dict as HookedTransformer would save it, and its config."""
    config = DEFAULTS | options
    d, e, wide, kind = (config[k] for k in ("d_model", "d_head", "d_mlp", "normalization_type"))
    shapes = {"embed.W_E": (config["d_vocab"], d), "unembed.W_U": (d, config["d_vocab_out"])}
    shapes["unembed.b_U"], tables = (config["d_vocab_out"],), {}

    def norm(name, kind, size=d):
        for part in {"LN": "wb", "RMS": "w"}.get(kind, ""):
            shapes[f"{name}.{part}"] = (size,)

    norm("embed.ln", "LN" if config["post_embedding_ln"] else None)
    norm("ln_final", _final_kind(config))
    if config["positional_embedding_type"] != "rotary":
        shapes["pos_embed.W_pos"] = (config["n_ctx"], d)
    for layer in range(config["n_layers"]):
        attn, mlp = f"blocks.{layer}.attn", f"blocks.{layer}.mlp"
        norm(f"blocks.{layer}.ln1", kind)
        for part in "QKV":
            shared = config["n_key_value_heads"] if part != "Q" else None
            heads, mark = (shared, "_") if shared else (config["n_heads"], "")
            shapes |= {
                f"{attn}.{mark}W_{part}": (heads, d, e),
                f"{attn}.{mark}b_{part}": (heads, e),
            }
        shapes |= {f"{attn}.W_O": (config["n_heads"], e, d), f"{attn}.b_O": (d,)}
        tables |= {f"{attn}.mask": _mask(config, layer), f"{attn}.IGNORE": torch.tensor(-math.inf)}
        if config["positional_embedding_type"] == "rotary":
            angles = torch.zeros(config["n_ctx"], config["rotary_dim"]).double()
            for i, j, turn in _pairs(config):
                angles[:, i] = angles[:, j] = turn
            tables[f"{attn}.rotary_sin"] = angles.sin().to(dtype)
            tables[f"{attn}.rotary_cos"] = angles.cos().to(dtype)
        if not config["attn_only"]:
            norm(f"blocks.{layer}.ln2", kind)
            norm(f"{mlp}.ln", kind if (kind, config["act_fn"]) == ("LN", "solu_ln") else None, wide)
            shapes |= {f"{mlp}.W_in": (d, wide), f"{mlp}.b_in": (wide,)}
            shapes |= {f"{mlp}.W_out": (wide, d), f"{mlp}.b_out": (d,)}
            shapes |= {f"{mlp}.W_gate": (d, wide)} if config["gated_mlp"] else {}
    generator = torch.Generator().manual_seed(seed)
    weights = {
        name: (0.3 * torch.randn(shape, generator=generator) + name.endswith(".w")).to(dtype)
        for name, shape in shapes.items()
    }
    return weights | tables, config


def tokens_for(n=5, length=7):
    return torch.randint(3, (n, length), generator=torch.Generator().manual_seed(1))


def worst_error(model, tokens, expected):
    sites = [name for name in expected if "hook_" in name and not name.endswith("pattern")]
    logits, found = model.run(tokens, sites)
    patterns = {f"{block}.attn.hook_pattern": x for block, x in model.attention(tokens).items()}
    found |= {name: patterns[name] for name in expected if name.endswith("pattern")}
    return max(float((x - expected[k]).abs().max()) for k, x in {"logits": logits, **found}.items())


def worst_sum_error(model, tokens):
    """How far any residual is from its components' sum plus a vector that no token changes."""
    found, errors = model.activations(tokens, model.sites), []
    for site in (site for site in model.sites if "hook_resid_" in site):
        rest = found[site] - sum(found[part] for part in model.components_before(site).values())
        errors.append(float((rest - rest.mean(dim=(0, 1))).abs().max()))
    return max(errors)
