"""A readout through training, as an animation."""

import base64
import tempfile
from collections.abc import Mapping
from pathlib import Path

from matplotlib.animation import FuncAnimation, PillowWriter
from numpy.typing import ArrayLike

from probekit.errors import require_number
from probekit.plots.beliefs import cloud
from probekit.plots.projection import Projection
from probekit.plots.style import panels


class Movie(FuncAnimation):
    """Plays in a notebook as a GIF, which needs neither scripts nor ffmpeg."""

    frames_per_second: float

    def __repr__(self) -> str:
        return "<animation of the readout through training>"

    def _repr_html_(self) -> str:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "movie.gif"
            self.save(path, writer=PillowWriter(fps=self.frames_per_second), dpi=80)  # type: ignore[arg-type]
            gif = base64.b64encode(path.read_bytes()).decode()
        return f'<img alt="The readout through training" src="data:image/gif;base64,{gif}">'


def movie(clouds: Mapping[str, ArrayLike], projection: Projection, seconds: float) -> Movie:
    """Animate the clouds, each under its title and shown for `seconds`."""
    seconds = require_number("seconds", seconds, 0.02, 60)
    figure, (ax,) = panels(size=(4.2, 4.2))
    limits = projection.limits_round(clouds.values())

    def draw(title: str) -> list:
        ax.clear()
        return [cloud(clouds[title], projection, title=title, limits=limits, ax=ax)]

    animation = Movie(figure, draw, frames=list(clouds), interval=1000 * seconds)
    animation.frames_per_second = 1 / seconds
    return animation
