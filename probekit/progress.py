"""Progress bars that leave no litter in a terminal, a notebook or a log."""

import sys
from typing import Any

from tqdm import tqdm

_FIRST_LOG_SECONDS, _LOG_SECONDS = 5, 60
_CURSOR_UP = "\x1b[A"  # how tqdm stacks nested bars


class _Bar(tqdm):
    monitor_interval = 0  # no background thread


def progress_bar(total: int, description: str, show: bool = True, initial: int = 0) -> Any:
    """A tqdm bar, to use in a `with` block. A log gets a plain line now and then instead."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    style: dict[str, Any] = {}
    if not show or sys.stderr is None:
        style = {"disable": True}
    elif hasattr(shell, "kernel"):
        style = {"file": _NotebookLine(), "mininterval": 0.5, "delay": 1, "ncols": 90}
    elif not sys.stderr.isatty():
        line = "{desc}: {n_fmt}/{total_fmt} in {elapsed}, about {remaining} left{postfix}"
        style = {"file": _LogLines(), "mininterval": _LOG_SECONDS, "delay": _FIRST_LOG_SECONDS}
        style |= {"miniters": 1, "bar_format": line}
    # Work comes in bursts, so the estimate rests on the mean rate and not on the latest.
    bar = _Bar(total=total, desc=description, initial=initial, leave=False, smoothing=0, **style)
    if isinstance(style.get("file"), _LogLines):
        bar.last_print_t -= _LOG_SECONDS  # the first line waits only for the delay
    return bar


class _LogLines:
    """Whole lines on stderr, without the codes that move a cursor."""

    def write(self, text: str) -> None:
        if line := text.replace(_CURSOR_UP, "").strip():
            print(line, file=sys.stderr, flush=True)

    def flush(self) -> None:
        pass


class _NotebookLine:
    """One output of a notebook cell, replaced in place. It needs no widget extension."""

    encoding = "utf-8"
    handle: Any = None

    def write(self, text: str) -> None:
        line = text.replace(_CURSOR_UP, "").strip()
        shown = {"text/plain": line} if line else {}
        if self.handle is not None:
            self.handle.update(shown, raw=True)
        elif line:
            self.handle = sys.modules["IPython"].display.display(shown, raw=True, display_id=True)

    def flush(self) -> None:
        pass
