"""Progress bars that leave nothing behind in a terminal, a notebook or a log."""

import sys
from typing import Any

from tqdm import tqdm


class _Bar(tqdm):
    monitor_interval = 0  # no background thread


def progress_bar(total: int, description: str, show: bool = True, initial: int = 0) -> Any:
    """A tqdm bar, to use in a `with` block. It stays silent where the output is a file or pipe."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if show and hasattr(shell, "kernel"):
        return _Bar(
            total=total, desc=description, initial=initial, leave=False, mininterval=0.5,
            file=_NotebookLine(), ncols=90,
        )  # fmt: skip
    disable = None if show else True
    return _Bar(total=total, desc=description, initial=initial, leave=False, disable=disable)


class _NotebookLine:
    """One output of a notebook cell, replaced in place. It needs no widget extension."""

    encoding = "utf-8"

    def __init__(self) -> None:
        self.handle = sys.modules["IPython"].display.display({}, raw=True, display_id=True)

    def write(self, text: str) -> None:
        line = text.strip()
        self.handle.update({"text/plain": line} if line else {}, raw=True)

    def flush(self) -> None:
        pass
