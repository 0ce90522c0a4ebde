"""Writes results as results.json, figures/ and one self-contained report.html."""

from __future__ import annotations

import base64
import io
import re
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2

from probekit.files import PathLike, as_path, refuse_to_overwrite, write_file
from probekit.plots.style import png_bytes
from probekit.reporting.record import plain, results_json, table_record
from probekit.reporting.tables import as_html

if TYPE_CHECKING:
    from probekit.reporting.result import Result

OUTPUTS = ("results.json", "report.html", "figures")


def check_free(folder: PathLike, overwrite: bool) -> None:
    """Refuse, before any long work, a folder where saving would replace something."""
    for name in OUTPUTS:
        refuse_to_overwrite(Path(folder) / name, overwrite)


def save_results(
    folder: PathLike,
    results: Sequence[Result] | Mapping[str, Result],
    *,
    title: str | None = None,
    overwrite: bool = False,
) -> Path:
    """Save results, the headline one first, under their own keys or those of a mapping."""
    folder = as_path(folder)
    check_free(folder, overwrite)
    if not isinstance(results, Mapping):
        results = {result.key: result for result in results}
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
    report = write_file(folder / "report.html", page)
    # Last, so that its presence means that everything else is there.
    records = {key: _record(result) for key, result in results.items()}
    write_file(folder / "results.json", results_json(records))
    return report


def render_fragment(result: Result) -> str:
    return _templates().get_template("result.html").render(result=result)


def _record(result: Result) -> dict[str, Any]:
    common = {"summary": result.summary, "warnings": result.warnings, "settings": result.settings}
    return common | {"shown_table": table_record(result.shown_table())} | result.record()


def _save_figures(folder: Path, key: str, result: Result) -> list[dict[str, Any]]:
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
    templates.filters["table"] = as_html
    return templates
