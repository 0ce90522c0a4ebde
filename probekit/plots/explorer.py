"""Clouds of points in a page: they rotate, and switch between sites and checkpoints."""

from __future__ import annotations

import base64
import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from matplotlib.figure import Figure

from probekit.arrays import Floats, Ints
from probekit.files import PathLike, refuse_to_overwrite, write_file
from probekit.plots.figure import png_bytes

_MAX_POINTS, _MAX_TOTAL = 4000, 150_000
_REACH = 500  # from the middle of a canvas to its edge, in its own units


@dataclass(frozen=True, eq=False)
class Frame:
    """One site at one step: a cloud [n, 2 or 3] for each panel, within 1 of the origin."""

    clouds: Sequence[Floats]
    caption: str = ""


def shown_rows(n_rows: int, n_clouds: int) -> Ints:
    """As many rows as a page should carry, in an order that puts no colour always on top."""
    return np.random.default_rng(0).permutation(n_rows)[: min(_MAX_POINTS, _MAX_TOTAL // n_clouds)]


def page_data(
    frames: Mapping[Any, Mapping[str, Frame]],
    *,
    titles: Sequence[str],
    colours: Floats,
    site: str = "",
    lines: Sequence[Floats] = (),
    labels: Sequence[tuple[str, Floats]] = (),
    question: str = "What does it look like?",
) -> dict[str, Any]:
    """What the page's script reads.

    Args:
        frames: By training step, or None, and then by site. All are of the same rows.
        titles: One for each panel.
        colours: Red, green and blue, from 0 to 1. [n, 3]
        site: The one shown first.
        lines: Each is its two ends.
        labels: Each is a text and its place.
        question: The heading over it in a report.
    """
    numbers: dict[str, int] = {}  # a cloud that several frames share is stored once

    def stored(cloud: Floats) -> int:
        whole = np.round(cloud.clip(-3, 3) * _REACH).astype("<i2")
        return numbers.setdefault(_base64(whole.tobytes()), len(numbers))

    first = next(iter(frames.values()))
    return {
        "question": question,
        "steps": list(frames),
        "sites": list(first),
        "site": list(first).index(site),
        "titles": list(titles),
        "dimensions": first[site].clouds[0].shape[1],
        "colours": _base64((colours * 255).astype(np.uint8).tobytes()),
        "lines": [np.round(ends * _REACH).tolist() for ends in lines],
        "labels": [[text, np.round(place * _REACH).tolist()] for text, place in labels],
        "frames": [
            [{"clouds": list(map(stored, f.clouds)), "caption": f.caption} for f in sites.values()]
            for sites in frames.values()
        ],
        "clouds": list(numbers),
    }


def explorer_html(data: Mapping[str, Any], still: bytes | None = None) -> str:
    """A fragment that needs no network. `still` is a PNG for where scripts do not run."""
    key = hashlib.sha256(json.dumps(data).encode()).hexdigest()[:12]
    return _template().render(data=data, key=key, still=still and _base64(still))


@dataclass(frozen=True, eq=False, repr=False)
class View3D:
    """A view that rotates when dragged. It shows itself in a notebook, and needs no network."""

    _data: Mapping[str, Any]
    _draw_still: Callable[[], Figure]

    def save(self, path: PathLike, *, overwrite: bool = False) -> Path:
        """Write it as one HTML file."""
        refuse_to_overwrite(path, overwrite)
        head = (
            '<!doctype html><html lang="en"><meta charset="utf-8"><link rel="icon" href="data:,">'
            '<meta name="viewport" content="width=device-width, initial-scale=1">'
            '<title>Three dimensions</title><body style="font: 16px system-ui, sans-serif">\n'
        )
        return write_file(path, head + explorer_html(self._data))

    def __repr__(self) -> str:
        return '<a view that rotates: show it in a notebook, or call .save("view.html")>'

    def _repr_html_(self) -> str:
        return explorer_html(self._data, png_bytes(self._draw_still(), dpi=80))


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


@cache
def _template() -> jinja2.Template:
    text = Path(__file__).with_suffix(".html").read_text("utf-8")
    return jinja2.Template(
        text, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined
    )
