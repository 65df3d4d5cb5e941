from html.parser import HTMLParser

from nbmonitor.records import Entry
from nbmonitor.view.bundle import bundle
from nbmonitor.view.history import History
from nbmonitor.view.page import Origin, document, fragment
from tests.view.frames import scalars, shown_series, unpack, unpack_page

HOSTILE = '</title></script><img src=x onerror="alert(1)"><!--'


def tags_of(html):
    tags = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(html)
    return tags


def hostile_history():
    history = History(HOSTILE)
    history.add(scalars([1], **{HOSTILE: [2.5]}))
    history.add(Entry(0, "session", {"config": {HOSTILE: "\ud800"}}))
    return history


def test_names_reach_the_page_whole_and_never_as_markup():
    html = document(hostile_history())
    tags = [tag for tag, _ in tags_of(html)]
    assert ("img" in tags, tags.count("script"), tags.count("title")) == (False, 1, 1)
    frames = unpack_page(html)[1]
    assert shown_series(frames) == {f"/{HOSTILE}": {1: 2.5}}
    assert unpack(frames["structure"])[0]["session"]["config"] == {HOSTILE: "\ud800"}


def test_a_fragment_has_its_image_and_view_id():
    html = fragment(hostile_history(), Origin("same"), image=b"PNG")
    (image,) = (attributes for tag, attributes in tags_of(html) if tag == "img")
    assert (image["src"], image["alt"]) == ("data:image/png;base64,UE5H", f"Charts of {HOSTILE}")
    assert unpack_page(html)[0]["viewId"] == "same"


def test_the_bundle_carries_uplots_licence():
    assert "Leon Sorokin" in bundle().script
    assert "Permission is hereby granted" in bundle().script
