"""Tables as HTML. One too wide for the page goes on below, with its keys repeated."""

from html import escape

import pandas as pd

from probekit.reporting.tables import Column, columns_of

_MAX_LINES = 200
_PAGE, _PADDING, _CHARACTER, _BOLD = 1040, 14, 7.7, 8.4  # pixels, in a wide font
_LONG = 32  # characters in a word that may be broken


def as_html(table: pd.DataFrame) -> str:
    left_out = len(table) - _MAX_LINES
    if left_out > 0:
        table = table.iloc[[*range(_MAX_LINES // 2), *range(-_MAX_LINES // 2, 0)]]
    columns = columns_of(table)
    keys = [column for column in columns if column.is_key]
    blocks: list[list[Column]] = [[]]
    for column in columns[len(keys) :]:
        if blocks[-1] and sum(map(_least_width, [*keys, *blocks[-1], column])) > _PAGE:
            blocks.append([])
        blocks[-1].append(column)
    note = f"<p>The middle {left_out:,} lines are left out.</p>" * (left_out > 0)
    return "\n".join(_table([*keys, *block]) for block in blocks) + note


def _table(columns: list[Column]) -> str:
    def cell(tag: str, column: Column, text: str) -> str:
        kind = "number" if column.is_numeric else "long" if _longest_word(text) > _LONG else ""
        return f"<{tag}{kind and f' class={kind!r}'}>{escape(text)}</{tag}>"

    head = "".join(cell("th", column, column.heading) for column in columns)
    cells = [[cell("th" if c.is_key else "td", c, text) for text in c.texts] for c in columns]
    body = "\n".join(f"<tr>{''.join(line)}</tr>" for line in zip(*cells, strict=True))
    return (
        f'<div class="scrolls"><table>\n<thead><tr>{head}</tr></thead>\n'
        f"<tbody>\n{body}\n</tbody></table></div>"
    )


def _least_width(column: Column) -> float:
    longest = min(max(map(_longest_word, column.texts), default=0), _LONG)
    return _PADDING + max(_CHARACTER * longest, _BOLD * _longest_word(column.heading))


def _longest_word(text: str) -> int:
    return max(map(len, text.split()), default=0)
