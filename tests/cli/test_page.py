import shutil

import pytest

from fxfuse.reports.text import escaped
from tests.cli.factories import MARKUP
from tests.cli.running import FACTORIES, factory, fxfuse, line_of
from tests.integrations.configs import LLAMA_70B, config_folder

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    if CHROMIUM is None:
        pytest.skip("the page is not tested, because there is no chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS)


@pytest.fixture
def open_page(browser, tmp_path):
    """Afterwards, nothing may have been logged, raised, shown in a dialog or requested."""
    page, file, events = browser.new_page(offline=True), tmp_path / "graphe à voir.html", []
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda what: events.append(what))
    page.on("request", lambda request: events.append(request.url))

    def opened(*arguments):
        fxfuse("graph", *arguments, "--output", file)
        page.goto(file.as_uri())
        return page

    yield opened
    page.close()
    assert events == [file.as_uri()]


def rows(page):
    return page.locator(".row:visible > summary > b").all_inner_texts()


def test_layers_unfold_and_a_click_shows_all_about_a_node(open_page):
    page = open_page(factory("stack"))
    assert rows(page) == ["layers.*", "Following layers"]
    assert page.locator(".before .cluster").count() == 3
    assert len({each.get_attribute("fill") for each in page.locator(".before .cluster > path").all()}) == 2

    page.locator(".after .node", has_text="mlp.up").click()
    panel = page.locator("#details").inner_text()
    for expected in ("layers.0.mlp.up.weight", "float32 [32, 16]", "linear + bias + activation", "@triton.jit"):
        assert expected in panel
    assert line_of(FACTORIES, "x * gain +").rpartition("/")[2] in panel
    assert page.locator(".before .partner").count() == 3

    page.get_by_role("button", name="Unfold 3 layers").click()
    assert rows(page) == ["layers.0", "layers.1", "layers.2", "Following layers"]
    page.get_by_text("layers.2", exact=True).click()
    page.locator(".row", has_text="layers.2").locator(".before .node", has_text="softmax").click()
    assert "attention in layers.2: the softmax runs over axis 1" in page.locator("#details").inner_text()
    page.get_by_role("button", name="Fold", exact=True).click()
    assert rows(page) == ["layers.*", "Following layers"]


def test_search_reaches_into_folded_layers_and_zoom_scales(open_page):
    page = open_page(factory("stack"))
    page.fill("#search", "layers.1 softmax")
    assert page.locator("#hits").inner_text() == "2 found"  # before and after
    page.press("#search", "Enter")
    assert "layers.1" in rows(page)
    assert page.locator(".node.hit.selected").text_content().split()[0] == "softmax"
    page.fill("#search", "nothing like it")
    assert (page.locator("#hits").inner_text(), page.locator(".hit").count()) == ("0 found", 0)

    width = page.locator("svg").first.bounding_box()["width"]
    page.get_by_label("Zoom in").click()
    assert page.locator("svg").first.bounding_box()["width"] == pytest.approx(1.25 * width, abs=1)

    page.keyboard.press("Escape")
    page.get_by_role("button", name="missed attention in layers.0").click()
    assert "softmax(-2)" in page.locator("#details").inner_text()


def test_a_module_named_like_markup_stays_text(open_page):
    page = open_page(factory("named_like_markup"))
    page.locator(".before .node", has_text=escaped(MARKUP)).click()
    assert f"{escaped(MARKUP)}.weight" in page.locator("#details").inner_text()
    assert page.locator("script").count() == 2


def test_a_graph_break_is_shown(open_page):
    page = open_page(factory("branching"))
    assert page.locator("#board > h2").all_inner_texts() == ["Graph 1", "Graph 2"]
    assert "Python branches on the value of a tensor" in page.locator("#overview").inner_text()


def test_a_long_section_is_cut_between_its_groups(open_page, monkeypatch):
    monkeypatch.setattr("fxfuse.inspection.page._MAX_NODES", 3)
    page = open_page(factory("block"))
    assert rows(page) == ["The whole graph, part 1", "The whole graph, part 2"]
    assert page.locator(".after .node", has_text="· mlp").count() == 2


@pytest.mark.sweep
def test_an_80_layer_model_opens_in_under_2_seconds(open_page, tmp_path):
    page = open_page(config_folder(tmp_path / "model", "llama", **LLAMA_70B))
    assert page.get_by_role("button", name="Unfold 80 layers").is_visible()
    assert page.evaluate("performance.getEntriesByType('navigation')[0].loadEventStart") < 2000
