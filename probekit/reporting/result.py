"""What every analysis returns."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from probekit.errors import ProbekitError, require_choice
from probekit.files import PathLike, refuse_to_overwrite, write_file
from probekit.plots.figure import PlotFigure
from probekit.plots.style import figure_of
from probekit.plots.width import drawn_to_width
from probekit.reporting.checks import Check
from probekit.reporting.export import as_csv, as_latex
from probekit.reporting.folder import output_folder
from probekit.reporting.record import table_record
from probekit.reporting.report import render_fragment
from probekit.reporting.tables import described, unrounded

_RECORDED = pd.DataFrame | pd.Series | str | int | float | None


@dataclass(frozen=True)
class Plot:
    """One figure of a result. `draw` takes `ax=` unless the figure has several panels.

    `question` is the reader's question that it answers, such as "Where is it read best?". In the
    report it is the heading over every figure that shares it.
    """

    caption: str
    draw: Callable[..., Axes | Figure]
    several_panels: bool = False
    in_report: bool = True
    question: str | None = None

    def figure(self, **options: Any) -> Figure:
        drawn = self.draw(**options)
        figure = drawn if isinstance(drawn, Figure) else figure_of(drawn)
        if isinstance(figure, PlotFigure):
            figure.keep_text_from_tex()
        return figure


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Result(ABC):
    """The outcome of an analysis. It prints as a table, and renders in a notebook.

    A result is plain data. To add a kind, declare its fields and its `plots`, and name it in
    `kinds.py`, so that `load_result` can open it.

    Attributes:
        summary: The finding in plain words, with a line for each of `checks`.
        checks: The tests behind the finding, each with `name`, `passed` and `figures`.
        table: The main figures.
        warnings: Reasons to doubt the set-up or the finding.
        settings: What was run, with its seed.
    """

    key: ClassVar[str]  # its section of results.json
    title: ClassVar[str]
    table_key: ClassVar[str] = "table"  # the name of `table` in that section
    extra_files: ClassVar[tuple[str, ...]] = ()  # names or glob patterns; see write_extra_files

    summary: str
    table: pd.DataFrame
    checks: tuple[Check, ...] = ()
    warnings: tuple[str, ...] = ()
    settings: Mapping[str, Any]

    @property
    def untested(self) -> tuple[str, ...]:
        """The names of the checks that could not be run or decided."""
        return tuple(check.name for check in self.checks if check.passed is None)

    @abstractmethod
    def plots(self) -> dict[str, Plot]:
        """Return the figures that this result can draw, by name, the main one first."""

    def record(self) -> dict[str, Any]:
        """Return what results.json holds of it. Arrays and tables are converted on writing.

        By default that is `table`, and each other public field that is a table, a number or text.
        """
        common = {field.name for field in fields(Result)}
        return {self.table_key: self.table} | {
            name: value
            for name, value in vars(self).items()
            if name not in common and not name.startswith("_") and isinstance(value, _RECORDED)
        }

    def full_record(self) -> dict[str, Any]:
        """Return its section of results.json: what every result has, and then `record()`."""
        common = {"summary": self.summary, "warnings": self.warnings, "settings": self.settings}
        return common | {"shown_table": table_record(self.shown_table())} | self.record()

    def write_extra_files(self, folder: Path) -> None:  # noqa: B027, since most results have none
        """Write the files that `extra_files` names, which are saved with the report."""

    def shown_table(self) -> pd.DataFrame:
        """Return the table as it is printed, where that is shorter than `table`."""
        return self.table

    def details(self) -> dict[str, pd.DataFrame | str]:
        """Return further tables and paragraphs for the report, by heading."""
        return {}

    def explorer(self) -> dict[str, Any] | None:
        """Return point clouds for the report's slider and site switch, if this result has any."""
        return None

    def plot(
        self,
        kind: str | None = None,
        *,
        ax: Axes | None = None,
        width: float | None = None,
        **options: Any,
    ) -> Figure:
        """Draw the main figure, or the one named `kind`, and return it unshown and unsaved.

        Args:
            kind: One of `result.plots()`.
            ax: Your own axes, for a figure of one panel.
            width: In inches, such as 3.25 for a column. Panels wrap, and text stays legible.
            options: Those of that figure, such as `site=`.
        """
        plots = self.plots()
        if not plots:
            raise ProbekitError("This result has nothing to draw. See its table.")
        kind = next(iter(plots)) if kind is None else kind
        require_choice("plot", kind, plots)
        taken = inspect.signature(plots[kind].draw).parameters
        for name in options:
            require_choice(f"option of the plot {kind!r}:", name, taken)
        if ax is None:
            draw = partial(plots[kind].figure, **options)
            return draw() if width is None else drawn_to_width(draw, width)
        if width is not None:
            raise ProbekitError("Your own ax has its size already. Pass ax or width, not both.")
        if plots[kind].several_panels:
            single = [name for name, plot in plots.items() if not plot.several_panels]
            raise ProbekitError(
                f"The plot {kind!r} has several panels, so it cannot go on one ax. "
                f"Leave ax out, or choose from: {', '.join(single)}."
            )
        return plots[kind].figure(ax=ax, **options)

    def save(self, folder: PathLike, *, overwrite: bool = False) -> Path:
        """Write a report, figures/ and results.json into `folder`, and return the report's path.

        `load_result(folder)` gives the result back.
        """
        with output_folder(folder, overwrite, self.extra_files) as output:
            return output.save([self])

    def to_latex(
        self,
        path: PathLike | None = None,
        *,
        table: str | pd.DataFrame | None = None,
        columns: Sequence[str] | Mapping[str, str] | None = None,
        digits: int | None = None,
        caption: str | None = None,
        label: str | None = None,
        overwrite: bool = False,
    ) -> str:
        """Return the printed table as LaTeX, which needs only the package booktabs.

        Args:
            path: A file to write it to as well.
            table: Another table: the name of an attribute, such as `"table"`, or a DataFrame.
            columns: The columns to keep, or a mapping from them to their headings.
            digits: Decimals for every number. By default each column has those that it needs.
            caption: Plain text. With this or `label`, the tabular is put in a `table` float.
            label: The key for `\\ref`.
            overwrite: Replace a file that exists.
        """
        chosen = self._chosen(
            [self.shown_table(), self.table] if table is None else [table], columns
        )
        return _written(as_latex(chosen, digits, caption, label), path, overwrite)

    def to_csv(
        self,
        path: PathLike | None = None,
        *,
        table: str | pd.DataFrame | None = None,
        columns: Sequence[str] | Mapping[str, str] | None = None,
        digits: int | None = None,
        overwrite: bool = False,
    ) -> str:
        """Return every column of `table` as CSV. The arguments are those of `to_latex`."""
        chosen = self._chosen(
            [self.table, self.shown_table()] if table is None else [table], columns
        )
        return _written(as_csv(chosen, digits), path, overwrite)

    def _unrounded_columns(self) -> Sequence[str]:
        """Return the columns whose numbers are settings, and so are never rounded."""
        return ()

    def _chosen(
        self,
        tables: Sequence[str | pd.DataFrame],
        columns: Sequence[str] | Mapping[str, str] | None,
    ) -> pd.DataFrame:
        """Return the `columns` of the first of `tables` that has them all."""
        found = [self._table_named(table) for table in tables]
        if columns is None:
            return unrounded(found[0], self._unrounded_columns())
        names = [columns] if isinstance(columns, str) else list(columns)
        found = [self._with_other_columns(table) for table in found]
        table = next((t for t in found if all(name in list(t) for name in names)), found[0])
        for name in names:
            require_choice("column", name, list(table.columns))
        table = unrounded(table, self._unrounded_columns())[names]
        return table.rename(columns=columns if isinstance(columns, Mapping) else {})

    def _table_named(self, table: str | pd.DataFrame) -> pd.DataFrame:
        if not isinstance(table, pd.DataFrame):
            tables = [name for name, value in vars(self).items() if isinstance(value, pd.DataFrame)]
            if not isinstance(getattr(self, str(table), None), pd.DataFrame):
                require_choice("table", table, tables)
            table = getattr(self, table)
        assert isinstance(table, pd.DataFrame)
        return table

    def _with_other_columns(self, table: pd.DataFrame) -> pd.DataFrame:
        """Add the columns of the printed and the full table, so that either name may be used."""
        for other in (self.table, self.shown_table()):
            if other.index.names == table.index.names != [None]:
                other = other[other.index.isin(table.index)]  # only some lines may print
            if other.index.equals(table.index):
                table = pd.concat([table, other.loc[:, ~other.columns.isin(table.columns)]], axis=1)
        return table

    def __repr__(self) -> str:
        return described(self.summary, self.shown_table(), self.warnings)

    def _repr_html_(self) -> str:
        return render_fragment(self)


def _written(text: str, path: PathLike | None, overwrite: bool) -> str:
    if path is not None:
        refuse_to_overwrite(path, overwrite)
        write_file(path, text)
    return text
