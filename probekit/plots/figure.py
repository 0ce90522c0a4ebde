"""The figure that every plot is drawn on, and how it becomes a file."""

import io
import re
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure
from matplotlib.text import Text

_TRUETYPE: Any = {"pdf.fonttype": 42, "ps.fonttype": 42}  # many journals refuse Type 3
_NO_LAYOUT: Any = {"figure.autolayout": False, "figure.constrained_layout.use": False}
_NOT_FOR_TEX = re.compile(r"[^ -~\n]|[\\%&#{}^~<>|]")


class PlotFigure(Figure):
    """Shows itself when it is the value of a notebook cell, and embeds its fonts as TrueType."""

    def savefig(self, fname: Any, **options: Any) -> None:
        # PdfPages embeds its fonts when it closes, and they must match how its text was set.
        is_page = hasattr(fname, "get_pagecount")
        with mpl.rc_context({} if is_page else _TRUETYPE):
            super().savefig(fname, **options)

    def keep_text_from_tex(self) -> None:
        """Under `text.usetex`, TeX would fail on R², and would run a name as a command."""
        if mpl.rcParams["text.usetex"]:
            for text in self.findobj(Text):
                words = text.get_text()
                if _NOT_FOR_TEX.search(words) and not words.startswith("$"):
                    text.set_usetex(False)

    def _repr_png_(self) -> bytes:
        return png_bytes(self, dpi=100)


def png_bytes(figure: Figure, dpi: int = 150) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=dpi, metadata={"Software": None})
    return buffer.getvalue()


def png_and_pdf(figure: Figure, dpi: int = 150) -> tuple[bytes, bytes]:
    """Both files from one layout, which the figure then keeps.

    Left to itself, matplotlib would lay the figure out and rehearse the drawing for each file.
    """
    figure.set_dpi(dpi)
    if (engine := figure.get_layout_engine()) is not None:
        engine.execute(figure)
    pdf = io.BytesIO()
    with mpl.rc_context(_NO_LAYOUT | _TRUETYPE):
        figure.set_layout_engine(None)
        png = png_bytes(figure, dpi)
        figure.savefig(pdf, format="pdf", dpi=300, metadata={"CreationDate": None})
    return png, pdf.getvalue()
