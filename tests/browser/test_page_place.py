"""The height, scroll and focus of a view that is replaced by its copy, or attached again."""

from pathlib import Path

import pytest
from playwright.sync_api import expect

from nbmonitor.view.history import History
from nbmonitor.view.page import Origin, fragment
from tests.browser.lab_dashboard import Dashboard
from tests.browser.page_runs import STEPS, layers, model_entry, samples
from tests.view.frames import clock, write_run

ADD = """([id, html]) => {
  const output = Object.assign(document.createElement("div"), { id });
  document.body.append(output);
  output.append(document.createRange().createContextualFragment(html));
}"""
BLANK, OTHER = (700, 900), (20, 15)
FRAMES = "async () => { for (let n = 0; n < 6; n++) await new Promise(requestAnimationFrame); }"


@pytest.fixture(scope="module")
def html(tmp_path_factory):
    records = [model_entry(layers(40)), clock(STEPS), *samples(layers(40), None, every=500)]
    reader = write_run(tmp_path_factory.mktemp("place") / "run.h5", records)
    return fragment(History.load(reader), Origin("one"))


def add(page, name, html):
    page.evaluate(ADD, [name, html])
    view = Dashboard(page.locator(f"#{name}"))
    view.root.wait_for()
    page.evaluate(FRAMES)
    return view


def remove(page):
    page.evaluate("(window.old = document.getElementById('old')).remove()")


@pytest.fixture
def old(page, html):
    """A view that has been resized and scrolled, with a caret in the midst of its search."""
    Path("host.html").write_text('<!doctype html><link rel="icon" href="data:,"><input id="other">')
    page.goto(Path("host.html").absolute().as_uri())
    view = add(page, "old", html)
    view.open("Layers")
    box = view.root.bounding_box()
    x, y = box["x"] + box["width"] - 5, box["y"] + box["height"] - 5
    page.mouse.move(x, y)
    page.mouse.down()
    page.mouse.move(x, y - 192)
    page.mouse.up()
    view.root.get_by_label("Search tensors").fill("fc")
    page.keyboard.press("ArrowLeft")
    page.evaluate(FRAMES)
    view.root.get_by_role("tree").evaluate("tree => { tree.scrollTop = 900; }")
    view.root.get_by_role("tabpanel").evaluate("body => { body.scrollTop = 250; }")
    page.evaluate(FRAMES)
    return view


def expect_place(view):
    expect(view.root).to_have_css("height", "500px")
    expect(view.root.get_by_role("tabpanel")).to_have_js_property("scrollTop", 250)
    expect(view.root.get_by_role("tree")).to_have_js_property("scrollTop", 900)


def expect_caret(view):
    search = view.root.get_by_label("Search tensors")
    expect(search).to_be_focused()
    expect(search).to_have_js_property("selectionStart", 1)


def test_a_copy_that_comes_after_the_removal_takes_the_place(page, old, html):
    remove(page)
    new = add(page, "new", html)
    expect_place(new)
    expect_caret(new)


def test_a_copy_that_comes_first_takes_the_focus_only_when_the_other_goes(page, old, html):
    new = add(page, "new", html)
    expect_caret(old)
    remove(page)
    expect_place(new)
    expect_caret(new)


def test_a_view_keeps_its_place_when_moved_or_attached_again_out_of_sight(page, old):
    page.evaluate("document.body.prepend(document.getElementById('old'))")
    expect_place(old)
    expect_caret(old)
    remove(page)
    page.evaluate("old.hidden = true; document.body.append(old)")
    page.evaluate(FRAMES)
    page.evaluate("old.hidden = false")
    expect_place(old)
    expect_caret(old)


@pytest.mark.parametrize(
    ("when", "point", "holder"),
    [("before", BLANK, "BODY"), ("after", BLANK, "BODY"), ("before", OTHER, "INPUT")],
)
def test_a_copy_leaves_the_focus_where_the_user_put_it(page, old, html, when, point, holder):
    if when == "after":
        remove(page)
    page.mouse.click(*point)
    if when == "before":
        remove(page)
    new = add(page, "new", html)
    expect_place(new)
    expect(new.root.locator(":focus")).to_have_count(0)
    assert page.evaluate("document.activeElement.tagName") == holder
