"""Every kind of page in Chromium: wide, on a phone and printed, with two classes and with eight."""

import io
import re
import shutil

import pytest
from pypdf import PdfReader

import mmsub
from mmsub_simulation import evaluate, simulate
from tests.fixtures.validation import table_data, table_study

SCRIPT = "<script>alert(1)</script>"
CLASSES = {
    2: ["Benign", SCRIPT],
    8: [
        "Luminal A",
        "Luminal B",
        "Basal-like",
        "HER2-enriched",
        "Claudin-low",
        "Apocrine",
        "N",
        "X",
    ],
}
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
PAGES = [
    "run/report.html",
    "run/sites/east/report.html",
    "folds/report.html",
    "validation/report.html",
    "why/explanation.html",
    "pages/p1-0.html",
]
# The cells and charts that lie beyond the page, or whose text lies beyond them.
CUT_OFF = """[...document.querySelectorAll("td, th, svg")].filter(cell =>
    cell.getBoundingClientRect().right > document.documentElement.clientWidth + 1 ||
    cell.tagName != "svg" && cell.scrollWidth > cell.clientWidth + 1).map(cell => cell.outerHTML)"""
UNLABELLED = """[...document.querySelectorAll("td[data-heading]")].filter(cell =>
    !cell.closest("table").rows[0].cells[cell.cellIndex].checkVisibility() &&
    getComputedStyle(cell, "::before").content == "none").length"""


@pytest.fixture(scope="module")
def page():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET).new_page()


@pytest.fixture(scope="module", params=CLASSES)
def folder(request, tmp_path_factory):
    folder, classes = tmp_path_factory.mktemp("pages"), CLASSES[request.param]
    study, (data, _) = table_study(classes, inner_folds=2), table_data(classes, 240)
    model = simulate(study, data, folder / "run", alone=True).model
    evaluate(study, data, folder / "folds", folds=2)
    new, _ = table_data(classes, 100, seed=1)
    mmsub.validate(model, new, folder / "validation", recalibrate=True)
    mmsub.explain(model, new, folder / "why", patients=["P1-0", "P1-1"])
    mmsub.patient_pages(model, new, folder / "pages")
    return folder


def squeezed(text):
    return re.sub(r"\s", "", text).replace("ﬁ", "fi")


@pytest.mark.parametrize("name", PAGES)
def test_a_page_is_whole_and_fetches_nothing(page, folder, name):
    events = []
    page.on("request", lambda request: events.append(request.url))
    page.on("console", lambda message: events.append(message.text))
    page.goto((folder / name).as_uri())
    assert events == [(folder / name).as_uri()] and page.locator("script").count() == 0
    for width in (1200, 375):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") == width
        assert page.evaluate(CUT_OFF) == [] and page.evaluate(UNLABELLED) == 0

    sheets = PdfReader(io.BytesIO(page.pdf(format="A4"))).pages
    printed = squeezed("".join(sheet.extract_text() for sheet in sheets))
    rows = page.locator("tr").all_text_contents()
    assert rows and [row for row in rows if squeezed(row) not in printed] == []
    if name.startswith("pages"):
        assert len(sheets) == 1 and "notamedicaldevice" in printed
    if page.locator(".bars i").count():
        red, green, blue = page.locator(".bars i").first.evaluate(
            "bar => getComputedStyle(bar).backgroundColor.match(/\\d+/g).map(n => n / 255)"
        )
        fills = [
            tuple(round(float(own), 2) for own in values)
            for sheet in sheets
            for values, operator in sheet.get_contents().operations
            if operator == b"rg"
        ]
        assert (round(red, 2), round(green, 2), round(blue, 2)) in fills


def test_the_first_screen_says_how_good_the_model_is(page, folder):
    page.set_viewport_size({"width": 1200, "height": 800})
    page.goto((folder / "folds" / "report.html").as_uri())
    summary, text = page.locator("#summary"), page.inner_text("body")
    assert "better than always calling" in summary.inner_text() and "worst" in summary.inner_text()
    assert summary.bounding_box()["y"] < 200
    assert page.locator("table:has(th:text-is('Without')) tbody th").first.inner_text() == "assay"
    assert ("principal components" in text) == ("Apocrine" in text) != ("Log-odds of" in text)
