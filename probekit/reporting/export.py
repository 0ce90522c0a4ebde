"""Tables as LaTeX and as CSV. In both, text stays text."""

import re
import unicodedata
from typing import Any

import pandas as pd

from probekit.errors import ProbekitError
from probekit.files import csv_text, spreadsheet_text
from probekit.reporting.tables import columns_of, is_float, is_missing, is_number

_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    # After \\ or a rule, [ and * would start an argument. The others would join a neighbour.
    **{character: f"{{{character}}}" for character in "[]*`'"},
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}",
    "<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", '"': r'\texttt{"}',
    "²": "$^2$", "±": r"$\pm$", "×": r"$\times$", "−": "$-$", "·": r"$\cdot$", "‖": r"$\|$",
    "≤": r"$\leq$", "≥": r"$\geq$", "≈": r"$\approx$", "→": r"$\to$", "∞": r"$\infty$",
    "…": r"\ldots{}", "–": "{--}", "—": "{---}", "‘": "{`}", "’": "{'}", "“": "{``}", "”": "{''}",
    "ß": r"\ss{}", "ø": r"\o{}", "Ø": r"\O{}", "æ": r"\ae{}", "Æ": r"\AE{}", "ł": r"\l{}",
    "Ł": r"\L{}", "λ": r"$\lambda$", "Λ": r"$\Lambda$",
    **{
        unicodedata.lookup(f"GREEK {'CAPITAL' if name.istitle() else 'SMALL'} LETTER {name}"):
            f"$\\{name}$"
        for name in (
            "alpha", "beta", "gamma", "delta", "epsilon", "zeta", "eta", "theta", "iota", "kappa",
            "mu", "nu", "xi", "pi", "rho", "sigma", "tau", "upsilon", "phi", "chi", "psi", "omega",
            "Gamma", "Delta", "Theta", "Xi", "Pi", "Sigma", "Phi", "Psi", "Omega",
        )
    },
}  # fmt: skip
# Unicode's combining accents, and LaTeX's commands for them.
_ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327", "`'^~\"rvc", strict=True))


def as_csv(table: pd.DataFrame, digits: int | None = None) -> str:
    """Return a table as CSV, with an empty cell for each missing value."""
    columns = [
        [spreadsheet_text(column.heading), *map(_csv_cell, column.cells, column.texts)]
        for column in columns_of(table, digits)
    ]
    return csv_text(zip(*columns, strict=True))


def as_latex(
    table: pd.DataFrame,
    digits: int | None = None,
    caption: str | None = None,
    label: str | None = None,
) -> str:
    if label is not None and not re.fullmatch(r"[\w:./-]+", str(label), re.ASCII):
        raise ProbekitError(f"label={label!r} cannot be a LaTeX key. Use one like 'tab:sites'.")
    columns, alignment = [], ""
    for column in columns_of(table, digits):
        texts = [latex_text(column.heading), *map(_latex_cell, column.cells, column.texts)]
        columns.append([text.ljust(max(map(len, texts))) for text in texts])
        alignment += "r" if column.is_numeric else "l"
    if not columns:
        raise ProbekitError("That table is empty for this result. Choose another with table=.")
    head, *body = [" & ".join(line) + r" \\" for line in zip(*columns, strict=True)]
    lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", head, r"\midrule", *body]
    lines += [r"\bottomrule", r"\end{tabular}"]
    if caption is not None or label is not None:
        opening = [r"\begin{table}", r"\centering", rf"\caption{{{latex_text(caption or '')}}}"]
        opening += [] if label is None else [rf"\label{{{label}}}"]
        lines = [*opening, *lines, r"\end{table}"]
    return "\n".join(lines) + "\n"


def latex_text(text: object) -> str:
    """Escape text so that LaTeX prints it as it is. A character that it lacks becomes [U+4E2D]."""
    escaped = "".join(map(_latex_character, unicodedata.normalize("NFC", str(text))))
    return escaped if "--" not in str(text) else re.sub(r"(?<!\{)(?<!\{-)-(?=-)", "-{}", escaped)


def _latex_character(character: str) -> str:
    if character in _LATEX:
        return _LATEX[character]
    if character.isspace():
        return " "
    if character.isascii() and character.isprintable():
        return character
    letter, *accents = list(unicodedata.normalize("NFD", character))
    if letter.isascii() and len(accents) == 1 and accents[0] in _ACCENTS:
        return f"\\{_ACCENTS[accents[0]]}{{{letter}}}"
    return f"{{[}}U+{ord(character):04X}{{]}}"


def _csv_cell(cell: Any, shown: str) -> object:
    if is_missing(cell):
        return ""
    return shown if is_float(cell) else spreadsheet_text(cell)


def _latex_cell(cell: Any, shown: str) -> str:
    if not is_number(cell) or is_missing(cell):
        return latex_text(shown)
    mantissa, _, exponent = shown.replace("inf", r"\infty").partition("e")
    return rf"${mantissa} \times 10^{{{int(exponent)}}}$" if exponent else f"${mantissa}$"
