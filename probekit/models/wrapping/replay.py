"""Runs the same tokens under one edit after another, without repeating the blocks before each."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn

from probekit.arrays import Ints
from probekit.errors import ProbekitError
from probekit.models.edit import Edit
from probekit.models.model import Model, Outputs
from probekit.models.wrapping.hugging_face import HuggingFaceModel
from probekit.models.wrapping.taps import Tap, close, tapping


def run_each(model: Model, tokens: Ints, site: str, edits: Sequence[Edit]) -> Iterator[Outputs]:
    """Yield the logits and one site's activations: unedited, and then under each edit alone.

    In a Hugging Face model, the blocks before an edit hand back what they gave in the first pass.
    """
    paths = _block_paths(model)[: _block_of(site)]
    returned: dict[str, Any] = {}
    keep = [(Tap(path), partial(returned.__setitem__, path)) for path in paths]
    with model.evaluating(), tapping(model.network, keep):
        unedited = model.run(tokens, site)
    yield unedited

    def run(n_blocks: int, *edit: Edit) -> Outputs:
        with model.evaluating(), ExitStack() as stack:
            for path in paths[:n_blocks]:
                stack.enter_context(_returning(model.network.get_submodule(path), returned[path]))
            return model.run(tokens, site, edit)

    # Blocks that pass anything on behind their outputs, such as shared keys, cannot be skipped.
    try:
        may_skip = bool(paths) and _agree(run(len(paths)), unedited, site)
    except ProbekitError:
        may_skip = False
    for edit in edits:
        yield run(_block_of(edit.site) if may_skip else 0, edit)


def _agree(a: Outputs, b: Outputs, site: str) -> bool:
    same_logits = a.logits is None or b.logits is None or close(a.logits, b.logits)
    return same_logits and close(a.activations[site], b.activations[site])


def _block_paths(model: Model) -> list[str]:
    """Return the path of each block that is called once a pass, in order."""
    if not isinstance(model, HuggingFaceModel) or model.reading == "by prefix":
        return []
    return [tap.path for site, tap in model.taps.items() if site.endswith("hook_resid_post")]


def _block_of(site: str) -> int:
    """Return the number of the block that a site is in, or 0 if it is in none."""
    found = re.match(r"blocks\.(\d+)\.", site)
    return int(found[1]) if found else 0


@contextmanager
def _returning(block: nn.Module, value: Any) -> Iterator[None]:
    """Have a block return `value` without computing. Its hooks still run."""
    own = vars(block).get("forward")  # accelerate gives a block a forward of its own
    vars(block)["forward"] = lambda *_, **__: value
    try:
        yield
    finally:
        del vars(block)["forward"]
        if own is not None:
            vars(block)["forward"] = own
