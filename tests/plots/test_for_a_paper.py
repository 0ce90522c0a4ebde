"""Figures in the user's style, at a column's width, with fonts that a journal accepts."""

import io
from dataclasses import dataclass
from functools import partial

import matplotlib as mpl
import numpy as np
import pandas as pd
import pytest
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure
from matplotlib.text import Text

import probekit as pk
from probekit.plots import beliefs, curves, scores
from probekit.plots.projection import Projection
from probekit.reporting.result import Plot, Result

TRUTH = np.random.default_rng(0).dirichlet(np.ones(3), 60)
CORNERS = ["first state", "second one", "third state"]
SITES = pd.DataFrame(
    {"r2": [0.9, 0.999], "untrained_r2": [0.5, 0.6]},
    ["blocks.0.hook_resid_post", "blocks.11.hook_resid_post"],
)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Drawn(Result):
    key, title = "drawn", "Drawn"

    def plots(self):
        lines = {f"the curve of control {i}, 5%": [i, i + 1, 0] for i in range(3)}
        clouds = {
            f"blocks.{i}.hook_resid_post\nheld-out R² 0.99": 2 * TRUTH - 1 / 3 for i in range(4)
        }
        sites = partial(scores.site_scores, SITES, {"untrained_r2": "untrained"}, xlabel="R²")
        return {
            "curves": Plot("", partial(curves.position_curves, [0, 1, 2], lines, ylabel="R²")),
            "clouds": Plot(
                "", partial(beliefs.side_by_side, clouds, Projection(TRUTH, CORNERS)), True
            ),
            "sites": Plot("", sites),
        }

    def record(self):
        return {}


RESULT = Drawn(summary="Drawn.", table=SITES, settings={})


def shown_texts(figure):
    """What is drawn, which leaves out the labels of ticks beyond the axes."""
    drawn, draw = [], Text.draw
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Text, "draw", lambda text, to: (drawn.append(text), draw(text, to)))
        figure.draw_without_rendering()
    return [text for text in drawn if text.get_visible() and text.get_text().strip()]


def test_our_colours_give_way_to_the_users_colours_and_fonts():
    assert RESULT.plot().axes[0].lines[0].get_color() == "#0072B2"
    style = {"axes.prop_cycle": mpl.cycler(color=["#112233", "#445566"]), "font.family": "serif"}
    with mpl.rc_context(style | {"font.size": 9}):
        ax = RESULT.plot(width=3.25).axes[0]
    assert [line.get_color() for line in ax.lines] == ["#112233", "#445566", "#112233"]
    assert (ax.xaxis.label.get_family(), ax.xaxis.label.get_size()) == (["serif"], 9)


def test_pdfs_embed_truetype_and_no_setting_changes(tmp_path):
    before, file = dict.copy(mpl.rcParams), io.BytesIO()
    figure = RESULT.plot(width=3.25)
    figure.savefig(file, format="pdf")
    RESULT.save(tmp_path)
    for pdf in (file.getvalue(), (tmp_path / "figures" / "drawn-curves.pdf").read_bytes()):
        assert b"/CIDFontType2" in pdf and b"/Type3" not in pdf
    assert dict.copy(mpl.rcParams) == before
    with PdfPages(tmp_path / "pages.pdf") as pages:  # its text and its fonts must be of one kind
        pages.savefig(figure)
    assert b"/CIDFontType2" not in (tmp_path / "pages.pdf").read_bytes()


@pytest.mark.parametrize("kind", RESULT.plots())
def test_at_a_columns_width_text_is_legible_inside_the_figure_and_apart(kind):
    figure = RESULT.plot(kind, width=3.25)
    texts = shown_texts(figure)
    boxes = [text.get_window_extent() for text in texts]
    assert figure.get_figwidth() == 3.25 and min(text.get_size() for text in texts) > 6.5
    assert all(figure.bbox.padded(1).count_contains(box.corners()) == 4 for box in boxes)
    level = [box for text, box in zip(texts, boxes, strict=True) if text.get_rotation() % 90 == 0]
    assert all(box.padded(-0.5).count_overlaps(level) == 1 for box in level)
    assert all(ax.bbox.width > figure.dpi for ax in figure.axes)


def test_corner_labels_lie_over_the_points():
    ax = RESULT.plot("clouds").axes[0]
    assert len(ax.texts) == 3
    assert all(t.zorder > ax.collections[0].zorder and t.get_bbox_patch() for t in ax.texts)


def test_tex_is_handed_no_text_that_it_would_run_or_fail_on():
    with mpl.rc_context({"text.usetex": True}):
        ax = RESULT.plot().axes[0]
    assert ax.xaxis.label.get_usetex()
    assert not any(text.get_usetex() for text in (ax.yaxis.label, *ax.get_legend().get_texts()))


@pytest.mark.parametrize(
    "options", [{"width": 325}, {"width": "3"}, {"width": 3, "ax": Figure().gca()}]
)
def test_a_width_that_cannot_be_meant_is_refused(options):
    with pytest.raises(pk.ProbekitError, match="width"):
        RESULT.plot(**options)
