"""The parts that write to a residual stream: their sites, short names and order.

An adapter lists these sites among its own, under transformer-lens's names, and the rest follows.

    embed, pos_embed    hook_embed, hook_pos_embed
    blocks.N.head.H     blocks.N.attn.hook_result.H, without the output bias
    blocks.N.attn       blocks.N.hook_attn_out, a component only where its heads are not sites
    blocks.N.mlp        blocks.N.hook_mlp_out
"""

import re
from collections.abc import Iterable

from probekit.errors import require_choice

# Each site's pattern, its short name, and its step within a block. The stream has no short name.
_STEPS = (
    (r"hook_embed", "embed", 0),
    (r"hook_pos_embed", "pos_embed", 1),
    (r"blocks\.(?P<block>\d+)\.hook_resid_pre", None, 0),
    (r"blocks\.(?P<block>\d+)\.attn\.hook_result\.(?P<head>\d+)", "blocks.{block}.head.{head}", 1),
    (r"blocks\.(?P<block>\d+)\.hook_attn_out", "blocks.{block}.attn", 2),
    (r"blocks\.(?P<block>\d+)\.hook_resid_mid", None, 3),
    (r"blocks\.(?P<block>\d+)\.hook_mlp_out", "blocks.{block}.mlp", 4),
    (r"blocks\.(?P<block>\d+)\.hook_resid_post", None, 5),
)

Place = tuple[int, int, int]  # block, step, head: they sort in the order of a forward pass


def head_site(block: int, head: int) -> str:
    return f"blocks.{block}.attn.hook_result.{head}"


def short_names(sites: Iterable[str]) -> dict[str, str]:
    """Return the sites that have a short name, by that name, in the order of writing."""
    parsed = sorted((found, site) for site in sites if (found := _parse(site)) and found[1])
    return {name: site for (_, name), site in parsed}


def site_among(name: str, sites: Iterable[str]) -> str:
    """Return the one of a result's `sites` that a name or a short name stands for."""
    sites = list(sites)
    site = short_names(sites).get(str(name), name)
    require_choice("site", site, sites)
    return site


def components_among(sites: Iterable[str]) -> dict[str, str]:
    """Return the components by short name. Heads, where they are sites, replace their layer."""
    named = short_names(sites)
    split = {name.replace(".head.0", ".attn") for name in named if name.endswith(".head.0")}
    return {name: site for name, site in named.items() if name not in split}


def written_before(components: dict[str, str], stream: str) -> dict[str, str] | None:
    """Return the components that come before a residual site, or None if `stream` is not one."""
    found = _parse(stream)
    if found is None or found[1]:
        return None
    return {name: site for name, site in components.items() if place(site) < found[0]}


def stream_up_to(sites: Iterable[str], last: str | None = None) -> list[str]:
    """Return the residual sites among `sites` in order, up to `last` if that is one of them."""
    stream = sorted((site for site in sites if written_before({}, site) is not None), key=place)
    return stream[: stream.index(last) + 1] if last in stream else stream


def place(site: str) -> Place:
    """Return a key that sorts components and residual sites in the order of a forward pass."""
    found = _parse(site)
    assert found is not None
    return found[0]


def _parse(site: str) -> tuple[Place, str] | None:
    for pattern, name, step in _STEPS:
        if match := re.fullmatch(pattern, site):
            numbers = {"block": -1, "head": 0} | {k: int(v) for k, v in match.groupdict().items()}
            return (numbers["block"], step, numbers["head"]), (name or "").format(**numbers)
    return None
