"""Writes results as results.json, figures/, one self-contained report.html, and their own data."""

from __future__ import annotations

import base64
import re
from collections import defaultdict
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, Protocol

import jinja2

from probekit.files import write_file
from probekit.plots.explorer import explorer_html
from probekit.plots.figure import png_and_pdf
from probekit.reporting.checks import prose_of
from probekit.reporting.html_tables import as_html
from probekit.reporting.record import RESULTS_FILE, plain, results_json
from probekit.reporting.storage import STORED_FILE, stored_bytes

REPORT_FILE = "report.html"
_OTHER_QUESTION = "What else was found?"
_PIXELS_AN_INCH = 115  # at which a figure's 10-point text is as large as the page's 16 pixels


class Reportable(Protocol):
    """What saving needs of a `Result`, which builds on this module."""

    key: ClassVar[str]
    title: ClassVar[str]
    extra_files: ClassVar[tuple[str, ...]]

    @property
    def warnings(self) -> tuple[str, ...]: ...
    def plots(self) -> Mapping[str, Any]: ...
    def explorer(self) -> dict[str, Any] | None: ...
    def full_record(self) -> dict[str, Any]: ...
    def write_extra_files(self, folder: Path) -> None: ...


def write_report(folder: Path, results: Mapping[str, Reportable], title: str | None) -> None:
    """Write results, by the keys of their sections, into an empty folder."""
    sections: list[dict[str, Any]] = []
    stated: set[str] = set()  # results on one model share its assumptions
    for key, result in results.items():
        figures, questions = _save_figures(folder / "figures", key, result), defaultdict(list)
        for figure in sorted(figures[1:], key=lambda figure: figure["question"] is None):
            questions[figure["question"] or _OTHER_QUESTION].append(figure)
        sections.append({
            "key": key,
            "result": result,
            "main": figures[0] if figures else None,
            "questions": questions,
            "explorer": plain(result.explorer()),
            "warnings": [text for text in dict.fromkeys(result.warnings) if text not in stated],
            "has_warnings_above": not stated.isdisjoint(result.warnings),
        })  # fmt: skip
        stated.update(result.warnings)
    title = title or next(iter(results.values())).title
    page = _templates().get_template("report.html").render(title=title, sections=sections)
    write_file(folder / REPORT_FILE, page)
    for result in results.values():
        result.write_extra_files(folder)
    write_file(folder / STORED_FILE, stored_bytes(results))
    records = {key: result.full_record() for key, result in results.items()}
    write_file(folder / RESULTS_FILE, results_json(records))


def render_fragment(result: Reportable) -> str:
    template = _templates().get_template("notebook.html")
    return template.render(result=result, warnings=dict.fromkeys(result.warnings))


def _save_figures(folder: Path, key: str, result: Reportable) -> list[dict[str, Any]]:
    figures: list[dict[str, Any]] = []
    stems: set[str] = set()
    for name, plot in result.plots().items():
        if not plot.in_report:
            continue
        figure = plot.figure()
        png, pdf = png_and_pdf(figure)
        # A name may be the user's, so it is made safe for a file, and kept apart from its likes.
        stem = re.sub(r"[^\w.-]", "_", f"{key}-{name}", flags=re.ASCII)[:100]
        stem += f"-{len(figures)}" * (stem.lower() in stems)
        stems.add(stem.lower())
        write_file(folder / f"{stem}.png", png)
        write_file(folder / f"{stem}.pdf", pdf)
        figures.append({
            "caption": plot.caption,
            "question": plot.question,
            "png": base64.b64encode(png).decode(),
            "width": round(figure.get_figwidth() * _PIXELS_AN_INCH),
        })  # fmt: skip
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
    templates.filters |= {"table": as_html, "prose": prose_of, "explorer": explorer_html}
    return templates
