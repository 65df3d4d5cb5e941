"""The Model and System tabs of real training, and settings that a float cannot hold."""

import shutil
from pathlib import Path

import pytest
import torch
from playwright.sync_api import expect
from torch import nn

import nbmonitor
from nbmonitor.records import Entry
from tests.browser.page_runs import open_dashboard, rows_of
from tests.browser.test_page_kernel import joined_to
from tests.store.helpers import ROOT, status
from tests.view.frames import clock, scalars, write_run

SEED = 2**64 - 59


class Choose(nn.Module):
    def forward(self, x):
        return x.argmax(dim=-1)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 8)
        self.blocks = nn.ModuleList([nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 8)])
        self.head = nn.Linear(8, 50, bias=False)
        self.head.weight = self.embed.weight
        self.choose, self.spare = Choose(), nn.ReLU()

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        self.choose(x)
        return self.head(x)


def warm_up(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (step + 1) / 100).step


def one_cycle(optimizer):
    return torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.5, total_steps=20).step


def by_hand(optimizer):
    return lambda: optimizer.param_groups[0].update(lr=optimizer.param_groups[0]["lr"] / 2)


def train(page, schedule, batches=lambda monitor, data: data):
    model, config = Tied(), {"seed": SEED, "parts": [{"seed": -SEED}]}
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    advance = schedule(optimizer)
    with nbmonitor.watch(model, optimizer, "run.h5", config=config, show=False) as monitor:
        for tokens in batches(monitor, torch.randint(50, (8, 4))):
            loss = nn.functional.cross_entropy(model(tokens), tokens)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            advance()
            monitor.step(loss)
    return open_dashboard(page, nbmonitor.open_run("run.h5").to_html("."))


def row(dashboard, name):
    return dashboard.root.get_by_role("row").filter(
        has=dashboard.page.get_by_title(name, exact=True)
    )


def test_ties_frozen_modules_and_missing_shapes_are_explained(page):
    dashboard = train(page, warm_up)
    dashboard.open("Model")
    for name, words in [
        ("embed", "tied to head.weight"),
        ("head", "tied to embed.weight"),
        ("head", "(400)"),
        ("blocks", "partly frozen"),
        ("blocks", "only holds others"),
        ("blocks.0", "Linearfrozen"),
        ("choose", "returns no floating-point tensor"),
        ("spare", "not called"),
    ]:
        expect(row(dashboard, name)).to_contain_text(words)
    bars = [row(dashboard, name).locator(".nbm-share") for name in ("embed", "blocks", "head")]
    shares = [float(bar.get_attribute("title")[:-1]) for bar in bars if bar.count()]
    assert sum(shares) == pytest.approx(100, abs=0.1)
    expect(dashboard.root.get_by_label("Adam")).to_contain_text("lr0.01, scheduled")
    expect(dashboard.root.get_by_label("Config", exact=True).last).to_contain_text(
        f'seed{SEED}parts[{{"seed":-{SEED}}}]'
    )
    dashboard.open("System")
    expect(dashboard.chart("system Waiting for data")).to_contain_text("monitor.batches(loader)")


@pytest.mark.parametrize(
    ("schedule", "said"),
    [
        (one_cycle, "lrscheduled, up to 0.5betas[0.85 to 0.95, 0.999], scheduled"),
        (by_hand, "lrscheduled, up to 0.01betas[0.9, 0.999]eps"),
    ],
)
def test_a_passing_rate_is_not_given_as_the_setting(page, schedule, said):
    dashboard = train(page, schedule, lambda monitor, data: monitor.batches(data))
    dashboard.open("Model")
    expect(dashboard.root.get_by_label("Adam")).to_contain_text(said)
    dashboard.open("System")
    expect(dashboard.root).not_to_contain_text("monitor.batches")


def test_a_file_of_format_1_has_its_model(page):
    run = nbmonitor.open_run(shutil.copy(ROOT / "tests/fixtures/format-1.h5", "old.h5"))
    dashboard = open_dashboard(page, run.to_html("."))
    dashboard.open("Model")
    expect(row(dashboard, "0")).to_have_text("0Linear8 × 416")  # noqa: RUF001
    expect(dashboard.root.get_by_label("SGD")).to_contain_text("lr0.05momentum")


def profiles(count):
    yield from (Entry(0, "session", {"host": "here"}), clock(range(1, count + 1)))
    for step in range(1, count + 1):
        operators = [{"name": f"op {n} of {step}", "self_cpu_seconds": n / 7} for n in range(60)]
        yield Entry(step, "profile", {"seconds": 0.01, "operators": operators})


def test_every_profile_is_offered(page):
    run = nbmonitor.open_run(write_run("run.h5", profiles(30)).path)
    dashboard = open_dashboard(page, run.to_html("."))
    dashboard.open("System")
    menu = dashboard.root.get_by_label("Profiled step")
    expect(menu.locator("option")).to_have_count(30)
    menu.select_option("1")
    card = dashboard.root.get_by_label("Operator profile")
    expect(card.get_by_role("row").nth(1)).to_contain_text("op 59 of 1")
    expect(card).to_contain_text("The slowest 48 of 60 operators.")


def test_the_kernel_supplies_profiles_that_the_view_lacks(page):
    with joined_to(page, profiles(210)) as dashboard:
        dashboard.open("System")
        dashboard.root.get_by_label("Profiled step").select_option("1")
        expect(dashboard.root.get_by_label("Operator profile")).to_contain_text("op 0 of 1–")  # noqa: RUF001


def test_long_integers_are_shown_sorted_and_exported_exactly(page):
    seeds = [SEED + 1, -SEED, 7, SEED, -SEED - 1]
    for number, seed in enumerate(seeds):
        session = Entry(0, "session", {"config": {"seed": seed}})
        write_run(f"{number}.h5", [session, scalars([1], **{"loss/total": [number]}), status(1)])
    view = open_dashboard(page, nbmonitor.compare("*.h5").to_html("."))
    view.button("Sort by seed").click()
    ordered = [str(seed) for seed in sorted(seeds)]
    expect(view.root.locator("[data-run] td:nth-child(3)")).to_have_text(ordered)
    with page.expect_download() as download:
        view.root.locator(".nbm-table-tool").click()
    assert [cells[3] for cells in rows_of(Path(download.value.path()))[1:]] == ordered
