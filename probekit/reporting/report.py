"""Writes results as results.json, figures/ and one self-contained report.html."""

from __future__ import annotations

import base64
import io
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, Protocol

import jinja2

from probekit.files import write_file
from probekit.plots.style import png_bytes
from probekit.reporting.checks import prose_of
from probekit.reporting.record import RESULTS_FILE, plain, results_json
from probekit.reporting.tables import as_html

REPORT_FILE = "report.html"


class Reportable(Protocol):
    """What saving needs of a `Result`, which builds on this module."""

    key: ClassVar[str]
    title: ClassVar[str]
    extra_files: ClassVar[tuple[str, ...]]

    def plots(self) -> Mapping[str, Any]: ...
    def explorer(self) -> dict[str, Any] | None: ...
    def full_record(self) -> dict[str, Any]: ...
    def write_extra_files(self, folder: Path) -> None: ...


def write_report(folder: Path, results: Mapping[str, Reportable], title: str | None) -> None:
    """Write results, by the keys of their sections, into an empty folder."""
    sections = [
        {
            "key": key,
            "result": result,
            "figures": _save_figures(folder / "figures", key, result),
            "explorer": plain(result.explorer()),
        }
        for key, result in results.items()
    ]
    title = title or next(iter(results.values())).title
    page = _templates().get_template("report.html").render(title=title, sections=sections)
    write_file(folder / REPORT_FILE, page)
    for result in results.values():
        result.write_extra_files(folder)
    records = {key: result.full_record() for key, result in results.items()}
    write_file(folder / RESULTS_FILE, results_json(records))


def render_fragment(result: Reportable) -> str:
    return _templates().get_template("result.html").render(result=result)


def _save_figures(folder: Path, key: str, result: Reportable) -> list[dict[str, Any]]:
    figures: list[dict[str, Any]] = []
    stems: set[str] = set()
    for name, plot in result.plots().items():
        if not plot.in_report:
            continue
        figure = plot.figure()
        png = png_bytes(figure)
        # A name may be the user's, so it is made safe for a file, and kept apart from its likes.
        stem = re.sub(r"[^\w.-]", "_", f"{key}-{name}", flags=re.ASCII)[:100]
        stem += f"-{len(figures)}" * (stem.lower() in stems)
        stems.add(stem.lower())
        write_file(folder / f"{stem}.png", png)
        pdf = io.BytesIO()
        figure.savefig(pdf, format="pdf", dpi=300, metadata={"CreationDate": None})
        write_file(folder / f"{stem}.pdf", pdf.getvalue())
        width = round(figure.get_figwidth() * 100)
        figures.append(
            {"caption": plot.caption, "png": base64.b64encode(png).decode(), "width": width}
        )
    return figures


@cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("probekit.reporting"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    templates.filters |= {"table": as_html, "prose": prose_of}
    return templates
