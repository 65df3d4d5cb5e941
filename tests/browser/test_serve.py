import contextlib
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.browser.jupyter import wait_until
from tests.browser.lab_dashboard import Dashboard
from tests.server.helpers import Recording, Served, Tunnel, finished, loss_at
from tests.tfevents.helpers import append, framed, scalar

LOSS = "loss/total"


@pytest.fixture
def visit(open_page):
    """Serves a path, and opens it through a tunnel. Gives the page and the tunnel."""
    with contextlib.ExitStack() as stack:

        def visit(path, **options):
            tunnel = Tunnel(stack.enter_context(Served(path)))
            stack.callback(tunnel.close)
            page = open_page(tunnel.origin, **options)
            stack.callback(page.close)
            page.goto(tunnel.url)
            return page, tunnel

        yield visit


def shown(page):
    return Dashboard(page.locator(".nbm-served-pane:visible"))


def has_every_step(view, chart):
    first, last = view.zoom
    return view.points(chart) >= last - first - 1


def test_an_empty_folder_becomes_a_dashboard_and_then_a_comparison(visit):
    Path("runs").mkdir()
    page, _ = visit("runs")
    view = shown(page)
    expect(page.get_by_role("heading", name="No runs yet")).to_be_visible()
    first = Recording("runs/first.h5").go_to(20)
    view.expect(step=20, status="running")
    first.go_to(40)
    view.expect(step=40)
    view.await_curve()

    name = "<img src=x onerror=alert(1)>"
    finished(f"runs/{name}.h5", floor=1)
    Path("runs/<b>cut.h5").write_bytes(Path(f"runs/{name}.h5").read_bytes()[:3000])
    expect(view.root.locator("header")).to_contain_text("2 runs compared1 running")
    expect(page.get_by_text("Left out: <b>cut.h5 is truncated")).to_be_visible()
    page.get_by_role("link", name=f"Open {name}").click()
    view.expect(step=50, status="finished")
    expect(page).to_have_title(f"{name} · nbmonitor")
    page.reload()
    view.expect(step=50)
    page.get_by_role("link", name="All 2 runs").click()
    first.finish()
    expect(view.root.locator("[data-run=first]")).not_to_contain_text("Running")


def test_a_run_has_detail_survives_a_cut_and_is_followed_when_started_again(visit, console_errors):
    run = Recording("run.h5").go_to(100_000)
    page, tunnel = visit("run.h5")
    view = shown(page)
    view.expect(step=100_000)
    view.drag(0.4, 0.5)

    tunnel.cut()
    expect(page.get_by_role("alert")).to_contain_text("The connection is lost")
    view.drag(0.4, 0.5)
    zoom = view.zoom
    run.go_to(100_500).finish()
    tunnel.is_up = True
    view.expect(step=100_500, status="finished")
    expect(page.get_by_role("alert")).to_be_hidden()
    wait_until(lambda: has_every_step(view, "loss"), "the detail that was asked for meanwhile")
    assert view.zoom == zoom
    console_errors[:] = [error for error in console_errors if "WebSocket connection" not in error]

    view.open("Config")
    again = Recording("run.h5", floor=3).go_to(7)
    view.expect(step=7, status="running", tab="config")
    again.finish()


def test_what_the_user_chose_in_a_comparison_survives_updates(visit):
    for number in range(1, 16):
        finished(f"runs/{number:02}.h5", floor=number, steps=20_000)
    going = Recording("runs/going.h5", floor=20).go_to(20_000)
    page, _ = visit("runs", viewport={"width": 700, "height": 600})
    view = shown(page)
    names = view.root.locator("tbody .nbm-legend-item .nbm-clip")
    expect(names).to_have_count(16)
    view.drag(0.4, 0.45, LOSS)
    zoom = view.zoom
    wait_until(lambda: view.points(LOSS) >= 16 * (zoom[1] - zoom[0] - 1), "every run's detail")
    for order in ("ascending", "descending"):
        view.button(f"Sort by best {LOSS}").click()
        expect(view.root.locator(f"[aria-sort={order}]")).to_have_text("best")
    view.button("01").click()
    colors = """rows => Object.fromEntries(rows.map((row) =>
        [row.dataset.run, row.querySelector("button > :first-child").outerHTML]))"""
    before = view.root.locator("tbody tr").evaluate_all(colors)
    scrolled = view.root.locator(".nbm-results, .nbm-body")
    scrolled.evaluate_all("all => all.forEach((each) => each.scrollTo(0, 30))")

    # The newcomer brings columns that come before the sorted one.
    going.go_to(20_100)
    append(framed(scalar(1, 0.5, "validation/loss")), "runs/board")
    expect(view.root.locator("[data-run=going]")).to_contain_text("20,100")
    expect(names).to_have_text(["going", *(f"{n:02}" for n in range(15, 0, -1)), "board"])
    expect(view.button("01")).to_have_attribute("aria-pressed", "false")
    expect(view.button("01")).to_be_focused()
    assert view.root.locator("tbody tr").evaluate_all(colors).items() > before.items()
    assert scrolled.evaluate_all("all => all.map((each) => each.scrollTop)") == [30, 30]

    page.get_by_role("link", name="Open going").dispatch_event("click")
    view.expect(step=20_100)
    page.go_back()
    expect(names).to_have_count(17)
    assert view.zoom == zoom
    assert scrolled.evaluate_all("all => all.map((each) => each.scrollTop)") == [30, 30]

    going.finish()
    Path("runs/going.h5").unlink()
    finished("runs/going.h5", steps=9)
    best = view.root.locator("[data-run=going]")
    expect(best).to_contain_text(f"{loss_at(np.arange(1, 10)).min():.4}")


def test_a_comparisons_download_has_every_step(visit):
    for floor in (0, 1):
        finished(f"runs/{floor}.h5", floor, steps=30_000)
    view = shown(visit("runs")[0])
    expect(view.chart(LOSS)).to_contain_text("thinned")
    rows = view.download("CSV", LOSS).read_text(encoding="utf-8").splitlines()
    assert len(rows) == 1 + 2 * 30_000


def test_tensorboard_logs_are_live(visit):
    append(framed(scalar(1, 5.0), scalar(2, 4.0)))
    page, _ = visit("logs")
    shown(page).expect(step=2)
    append(framed(scalar(3, 3.0)))
    shown(page).expect(step=3)


def test_a_page_without_the_token_says_what_to_do(open_page, console_errors):
    with Served(".") as server:
        origin = f"http://127.0.0.1:{server.port}"
        page = open_page(origin)
        assert page.goto(f"{origin}/").status == 403
        expect(page.locator("body")).to_contain_text("Open the whole address")
        page.close()
    console_errors[:] = [error for error in console_errors if "403" not in error]
