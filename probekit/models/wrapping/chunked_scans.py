"""Keeps the scan of Mamba-2, and of the hybrids that use its mixer, within a batch's budget.

The mixer pads each sequence to whole chunks, of 256 tokens by default, and relates each pair of
positions in a chunk. The size of a chunk changes only the order of the sums.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

_SHORTEST_CHUNK = 16


def mixer_paths(network: nn.Module) -> list[str]:
    """Return the path of each submodule that scans its input in chunks."""
    marks = ("chunk_size", "num_heads", "head_dim", "ssm_state_size")
    parts = network.named_modules()
    return [path for path, part in parts if all(hasattr(part, mark) for mark in marks)]


@contextmanager
def short_chunks(mixers: list[Any], length: int) -> Iterator[None]:
    """Within the block, the mixers' chunks are no longer than sequences of `length` need."""
    enough = max(_SHORTEST_CHUNK, 1 << (length - 1).bit_length())  # a power of two
    with ExitStack() as restore:
        for mixer in mixers:
            restore.callback(setattr, mixer, "chunk_size", mixer.chunk_size)
            mixer.chunk_size = min(mixer.chunk_size, enough)
        yield


def scan_width(mixer: Any) -> int:
    """Return the entries for each token of the scan's widest tensor: its pairs, or its states."""
    return int(mixer.num_heads * max(mixer.chunk_size, mixer.head_dim * mixer.ssm_state_size))
