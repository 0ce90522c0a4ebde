import shutil

import pytest
from playwright.sync_api import sync_playwright

import probekit as pk

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on the PATH")

MISCHIEF = '</script><img src="x" onerror="console.error(1)">'


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    process = pk.HMM(pk.mess3().transitions, name=MISCHIEF)
    model = pk.recurrent(process, "gru", n_layers=2, d_model=12, d_state=12)
    history = pk.train(model, process, 40, length=6, checkpoints=3)
    return pk.probe_checkpoints(history, process).save(tmp_path_factory.mktemp("report"))


def test_the_report_works_offline_on_a_phone(report):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        page = browser.new_page(viewport={"width": 360, "height": 740})
        problems, requests = [], []
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(report.as_uri())

        def shown():
            picture = page.locator("canvas").nth(1).evaluate("canvas => canvas.toDataURL()")
            return picture, page.locator(".explorer figcaption").inner_text()

        last = shown()
        assert page.locator("output").inner_text() == "40"
        page.get_by_role("slider").press("Home")
        first = shown()
        assert page.locator("output").inner_text() == "0"
        page.get_by_role("combobox").select_option("concat")
        assert all(len(set(views)) == 3 for views in zip(last, first, shown(), strict=True))

        for summary in page.locator("summary").all():
            summary.click()
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        assert MISCHIEF in page.locator("body").inner_text()
        assert problems == []
        assert [url for url in requests if not url.startswith("data:")] == [report.as_uri()]
        browser.close()
