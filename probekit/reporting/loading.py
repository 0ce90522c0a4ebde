"""`load_result`: opens what a result's `save` or a command wrote."""

import base64
import html
import io
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.image import imread

from probekit import migrations
from probekit.errors import ProbekitError, notify, require_choice
from probekit.files import PathLike, as_path
from probekit.plots.style import axes_or_new
from probekit.reporting.checks import checks_in
from probekit.reporting.kinds import BUILD_PROCESS
from probekit.reporting.record import RESULTS_FILE, read_results, sections_of, shown_table
from probekit.reporting.report import REPORT_FILE
from probekit.reporting.result import Plot, Result
from probekit.reporting.storage import STORED_FILE, read_stored

_DPI = 150  # of a saved figure


def load_result(folder: PathLike, section: str | None = None) -> Any:
    """Open a result that `.save()` or a command wrote. It runs no model and unpickles nothing.

    The result has the same text, tables, checks, figures and fitted readouts as the one that was
    saved. A folder from an earlier release gives a `RecordedResult`, with a warning that names
    what it lacks.

    Args:
        folder: The folder, or its report.html or results.json.
        section: Which of the folder's results to open, such as `"train"`. By default, the one
            that the report leads with.
    """
    folder = as_path(folder)
    if folder.name in (REPORT_FILE, RESULTS_FILE, STORED_FILE):
        folder = folder.parent
    if not (folder / RESULTS_FILE).is_file():
        raise ProbekitError(
            f"There is no {folder / RESULTS_FILE}. Name a folder that .save() or a command has "
            "finished writing."
        )
    sections = sections_of(read_results(folder))
    section = next(iter(sections)) if section is None else section
    require_choice("section", section, sections)
    stored = folder / STORED_FILE
    result = read_stored(stored, section) if stored.exists() else None
    if result is None:
        result = _recorded(folder, section, sections[section])
        notify(f"{folder} holds only the report of this result. It lacks {result.lacks}.")
    elif not isinstance(result, Result) or result.summary != sections[section]["summary"]:
        raise ProbekitError(
            f"{stored} and the {RESULTS_FILE} beside it were not saved together. Delete the first "
            "to open what the second holds."
        )
    moved: dict[str, Any] = {"folder": folder}  # a sweep's cells are wherever its folder is now
    return replace(result, **moved) if "folder" in vars(result) else result


class NotRecorded(ProbekitError, AttributeError):
    """A `RecordedResult` was asked for something that its files do not hold."""


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class RecordedResult(Result):
    """All that results.json and figures/ hold of a result that was not stored whole.

    Each entry of its section is an attribute, such as `verdict`, `kl` or `r2_by_position`. Its
    words and its verdict are those of the release that saved it.

    Attributes:
        lacks: What the result had and this does not, in words.
    """

    title = "A saved result"

    key: str  # type: ignore[misc]
    lacks: str
    _section: Mapping[str, Any]  # as it is in results.json
    _attributes: Mapping[str, Any]
    _pictures: Mapping[str, tuple[str, bytes]]  # by name, a caption and a PNG

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in self._attributes:
            raise NotRecorded(
                f"This saved result has no {name!r}: it lacks {self.lacks}. Run the analysis again "
                f"for those. It has: {', '.join(self._attributes)}."
            )
        return self._attributes[name]

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._attributes]

    @property
    def untested(self) -> tuple[str, ...]:
        return tuple(self._section.get("untested", super().untested))

    def shown_table(self) -> pd.DataFrame:
        return shown_table(self._section)

    def plots(self) -> dict[str, Plot]:
        return {
            name: Plot(caption, partial(_draw_picture, png))
            for name, (caption, png) in self._pictures.items()
        }

    def details(self) -> dict[str, pd.DataFrame | str]:
        return {k: v for k, v in self._attributes.items() if isinstance(v, pd.DataFrame)}

    def record(self) -> dict[str, Any]:
        return dict(self._section)


def _recorded(folder: Path, key: str, section: Mapping[str, Any]) -> RecordedResult:
    try:
        attributes = _with_tables(migrations.result_section(key, section))
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise ProbekitError(
            f"{folder / RESULTS_FILE} is damaged: its section {key!r} is not as probekit wrote it."
        ) from error
    if key in ("fit_hmm", "extract") and (folder / "process.npz").is_file():
        attributes["process"] = resolve_name(BUILD_PROCESS)(folder / "process.npz")
    pictures = _pictures(folder, key)
    figures = "the data to draw its figures anew" if pictures else "its figures"
    return RecordedResult(
        summary=section["summary"],
        table=attributes.pop("table", shown_table(section)),
        checks=checks_in(section["summary"]),
        warnings=tuple(section["warnings"]),
        settings=section.get("settings", {}),
        key=key,
        lacks=f"{figures}, the short names of its checks, any fitted readouts, and the methods of "
        "its own kind",
        _section=section,
        _attributes=attributes,
        _pictures=pictures,
    )


def _with_tables(value: Any) -> Any:
    """Turn each `migrations.Lines` into a DataFrame, or into a Series if its lines are numbers."""
    if isinstance(value, migrations.Lines):
        lines = list(value.values())
        index = pd.Index(list(value))
        index = index.set_names(value.levels) if index.nlevels == len(value.levels) else index
        if not all(isinstance(line, dict) for line in lines):
            return pd.Series(lines, index, float)
        table = pd.DataFrame(lines, index)
        return table.astype(dict.fromkeys(table.columns[table.isna().all()], float))
    if isinstance(value, dict):
        return {key: _with_tables(item) for key, item in value.items()}
    return value


def _pictures(folder: Path, key: str) -> dict[str, tuple[str, bytes]]:
    """Return a section's figures in the report's order, with the captions that it gives them."""
    report = folder / REPORT_FILE
    page = report.read_bytes() if report.is_file() else b""
    captions = dict(re.findall(rb'base64,([^"]*)"[^>]* alt="([^"]*)"', page))
    order, found = {png: place for place, png in enumerate(captions)}, []
    for file in folder.glob("figures/*.png"):
        if file.name.startswith(f"{key}-"):
            name, png = file.stem.removeprefix(f"{key}-"), file.read_bytes()
            copy = base64.b64encode(png)
            caption = html.unescape(captions.get(copy, b"").decode()) or name
            found.append((order.get(copy, len(order)), name, caption, png))
    return {name: (caption, png) for _, name, caption, png in sorted(found)}


def _draw_picture(png: bytes, ax: Axes | None = None) -> Axes:
    try:
        pixels = imread(io.BytesIO(png))
    except (OSError, SyntaxError) as error:  # Pillow raises the second for what is not a PNG
        raise ProbekitError("This figure's file is damaged. Copy the folder again.") from error
    ax = axes_or_new(ax, (pixels.shape[1] / _DPI, pixels.shape[0] / _DPI))
    ax.imshow(pixels)
    ax.set_axis_off()
    return ax
