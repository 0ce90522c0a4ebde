import shutil
from dataclasses import replace

import pytest
from playwright.sync_api import sync_playwright

import probekit as pk
from probekit.reporting.folder import output_folder

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on the PATH")

MISCHIEF = '</script><img src="x" onerror="console.error(1)">'
ASSUMED = "The heads were assumed to be four."
DESKTOP, PHONE = 1100, 360


@pytest.fixture(scope="module")
def results():
    process = pk.HMM(pk.rrxor().transitions, name=MISCHIEF)
    model = pk.recurrent(process, "gru", n_layers=2, d_model=12, d_state=12)
    history = pk.train(model, process, 40, length=9, checkpoints=3, progress=False)
    across = pk.probe_checkpoints(history, process, untrained_draws=2, progress=False)
    found = [across.results[40], across]
    return [replace(result, warnings=(ASSUMED,)) for result in found]


@pytest.fixture(scope="module")
def report(results, tmp_path_factory):
    with output_folder(tmp_path_factory.mktemp("report"), False) as folder:
        return folder.save(results)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture(params=[DESKTOP, PHONE])
def visit(browser, request):
    """Opens a file, which must fit the width, and log and fetch nothing."""
    page = browser.new_page(viewport={"width": request.param, "height": 900})
    problems, requests = [], []
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(str(error)))
    page.on("request", lambda request: requests.append(request.url))

    def opened(path):
        page.goto(path.as_uri())
        return page

    yield opened
    assert page.evaluate("document.documentElement.scrollWidth") <= request.param
    assert problems == []
    assert [url for url in requests if not url.startswith("data:")] == [page.url]
    page.close()


def pictures(view):
    return tuple(view.locator("canvas").evaluate_all("all => all.map(c => c.toDataURL())"))


def assert_rotates(view):
    """By dragging and by key, with every panel turning together."""
    canvas, mouse = view.locator("canvas").first, view.page.mouse
    at_first = pictures(view)
    canvas.hover()
    mouse.down()
    canvas.hover(position={"x": 40, "y": 60})
    mouse.up()
    dragged = pictures(view)
    canvas.hover()
    assert pictures(view) == dragged
    canvas.press("ArrowLeft")
    assert all(len(set(seen)) == 3 for seen in zip(at_first, dragged, pictures(view), strict=True))


def test_the_report_leads_with_its_verdict_and_hides_no_column(report, results, visit):
    page = visit(report)
    leading = page.locator("#probe > *").evaluate_all("all => all.map(e => e.tagName)")
    assert leading[:3] == ["P", "UL", "FIGURE"]
    outcomes = page.locator("#probe .outcome").all_inner_texts()
    assert outcomes == [check.outcome for check in results[0].checks]
    assert all(heading.endswith("?") for heading in page.locator(".question").all_inner_texts())
    page.locator("details").evaluate_all("all => all.forEach(details => details.open = true)")
    text = page.locator("body").inner_text()
    assert MISCHIEF in text and text.count(ASSUMED) == 1
    assert set(results[0].table) <= set(page.locator("thead th").all_inner_texts())
    hidden = page.locator(".scrolls").evaluate_all("a => a.map(e => e.scrollWidth - e.clientWidth)")
    assert max(hidden) == 0 or page.viewport_size["width"] == PHONE


def test_the_readout_rotates_and_follows_the_site_and_the_checkpoint(report, visit):
    view = visit(report).locator("#checkpoints .explorer")

    def shown():
        return pictures(view)[1], view.locator("figcaption").inner_text()

    last = shown()
    assert view.locator("output").inner_text() == "40"
    view.get_by_role("slider").press("Home")
    first = shown()
    assert view.locator("output").inner_text() == "0"
    sites = view.get_by_role("combobox")
    sites.select_option(index=(sites.evaluate("select => select.selectedIndex") + 1) % 3)
    assert all(len(set(views)) == 3 for views in zip(last, first, shown(), strict=True))
    assert_rotates(view)


def test_a_view_shown_twice_in_a_notebook_rotates_in_both_places(results, visit, tmp_path):
    four = pk.random_hmm(4, 3).sample(20, 5).beliefs
    beliefs = pk.plots.view_3d(four, labels=[MISCHIEF] * 4, title=MISCHIEF)
    cells = [beliefs._repr_html_()] * 2 + [results[0].view_3d()._repr_html_()]
    (tmp_path / "cells.html").write_text("".join(cells), "utf-8")
    page = visit(tmp_path / "cells.html")
    assert page.locator(".explorer").count() == 3 and page.locator("img").count() == 0
    for view in page.locator(".explorer").all():
        assert_rotates(view)
