"""The Evaluation tab of real runs, against scikit-learn."""

import numpy as np
import pytest
import torch
from playwright.sync_api import expect
from sklearn import metrics as sk

import nbmonitor
from nbmonitor import Evaluation
from nbmonitor.view.history import History
from nbmonitor.view.page import Origin, fragment
from nbmonitor.view.saved import saved_bundle
from tests.browser.jupyter import REPOSITORY
from tests.browser.lab_dashboard import Dashboard
from tests.browser.page_runs import click, open_dashboard, point_in, rows_of
from tests.browser.test_page_kernel import joined_to_run
from tests.view.pass_runs import classified, scored

RELEASED = REPOSITORY / "tests/fixtures/format-1.h5"
NAMES = ["ant", "<img src=x>", "cat", "dog"]
REPLACE_BODY = """(html) =>
    document.body.replaceChildren(document.createRange().createContextualFragment(html))"""


def open_tab(page, run):
    view = open_dashboard(page, run.to_html("run.html"))
    view.open("Evaluation")
    return view


def expect_step(view, step):
    expect(view.root.locator("[data-pass]")).to_have_attribute("data-pass", str(step))


def cells(within):
    return [
        row.replace("\n", "").split("\t") for row in within.locator("tbody tr").all_inner_texts()
    ]


def numbers(rows):
    return np.array([row[1:] for row in rows], float)


def results(view):
    return numbers(cells(view.root.get_by_label("Results")))


def check_threshold(view, truth, scores):
    """The figures are those of the threshold that is shown, which this returns."""
    view.page.evaluate("new Promise(requestAnimationFrame)")
    threshold = float(view.root.locator(".nbm-threshold-value").inner_text())
    shown = view.root.get_by_label("At the threshold").locator("dd").all_inner_texts()
    predicted = scores >= threshold
    tn, fp, fn, tp = sk.confusion_matrix(truth, predicted).ravel()
    rates = sk.precision_recall_fscore_support(truth, predicted, average="binary")[:3]
    expected = [*rates, fp / (fp + tn), tp, fp, fn, tn]
    assert [float(each) for each in shown] == pytest.approx(expected, abs=6e-4)
    precision = sk.average_precision_score(truth, scores)
    expect(view.chart("precision_recall")).to_contain_text(f"AP {precision:.4f}")
    expect(view.chart("roc")).to_contain_text(f"AUROC {sk.roc_auc_score(truth, scores):.4f}")
    return threshold


def test_a_classifiers_passes(page):
    passes = classified([0.5, 2, 1])
    view = open_tab(page, scored(passes, evaluation=Evaluation(class_names=NAMES)))
    truth = passes[0]["targets"].numpy()
    guess = np.full_like(truth, np.bincount(truth).argmax())
    for step, press in [(3, None), (2, "Best"), (1, "Earlier pass"), (3, "Latest")]:
        if press:
            view.button(press).click()
        expect_step(view, step)
        scores = passes[step - 1]["outputs"].softmax(1).numpy()
        predicted = scores.argmax(1)
        matrix = sk.confusion_matrix(truth, predicted)
        assert numbers(rows_of(view.download("CSV", "confusion"))[1:]).tolist() == matrix.tolist()
        by_class = np.transpose(sk.precision_recall_fscore_support(truth, predicted))
        assert numbers(cells(view.chart("classes"))) == pytest.approx(by_class, abs=6e-4)
        expected = [
            [sk.accuracy_score(truth, each), sk.f1_score(truth, each, average="macro")]
            for each in (predicted, guess)
        ]
        assert results(view) == pytest.approx(np.array(expected), rel=1e-3)
    assert numbers(rows_of(view.download("CSV", "classes"))[1:]) == pytest.approx(by_class)
    expect(view.root.get_by_label("Results")).to_contain_text("Always guessing dog")
    expect(page.locator("img")).to_have_count(0)

    hardest, losses = view.chart("hardest"), -np.log(scores[np.arange(300), truth])
    order = np.argsort(-losses)
    assert [int(row[0]) for row in cells(hardest)] == order[:100].tolist()
    assert cells(hardest)[0][-2:] == ["always wrong", "=scan 0"]
    click(view.chart("confusion"), 0.625, 0.875)
    expect(hardest).to_contain_text(f"of {matrix[3, 2]}, worst first")
    _, *rows = rows_of(view.download("CSV", "hardest"))
    in_cell = [at for at in order if (truth[at], predicted[at]) == (3, 2)][: max(len(rows), 1)]
    assert [(row[0], row[1], row[2], row[-1]) for row in rows] == [
        (str(at), "dog", "cat", f"'=scan {at}") for at in in_cell
    ]
    hardest.get_by_role("button", name="dog predicted as cat").click()
    expect(hardest).to_contain_text("100 of 300")

    view.chart("classes").get_by_role("button", name="cat").click()
    assert check_threshold(view, truth == 2, scores[:, 2]) == 0.5
    view.root.get_by_label("Threshold", exact=True).press("ArrowRight")
    assert check_threshold(view, truth == 2, scores[:, 2]) > 0.5
    for chart, down in [("roc", 0.1), ("precision_recall", 0.7)]:
        area = view.chart(chart).locator(".nbm-area")
        area.hover(**point_in(view.chart(chart), 0.1, 0.5))
        page.mouse.down()
        area.hover(**point_in(view.chart(chart), 0.8, down))
        assert check_threshold(view, truth == 2, scores[:, 2]) < 0.25
        page.mouse.up()
        view.root.get_by_label("Threshold", exact=True).press("End")


def test_a_confident_model_with_long_names_at_the_default_height(page):
    random = torch.Generator().manual_seed(0)
    truth = torch.rand(1500, generator=random) < 0.3
    logits = 25 * (torch.randn(1500, generator=random).double() + 2.5 * truth - 1.2)
    names = [f"Adenocarcinoma of the lung, stage {n}, differentiated" for n in ("II", "III")]
    paths = [f"/data/{'images/' * 30}file_{n}.png" for n in range(1500)]
    observed = {"outputs": logits, "targets": truth.long(), "metadata": paths}
    page.set_viewport_size({"width": 960, "height": 692})
    view = open_tab(page, scored([observed] * 2, evaluation=Evaluation(class_names=names)))
    expect(view.root.get_by_label("At the threshold")).to_be_in_viewport(ratio=1)
    file_name = view.chart("hardest").get_by_text(f"file_{cells(view.chart('hardest'))[0][0]}.png")
    assert file_name.first.evaluate("it => it.scrollWidth == it.clientWidth && it.clientWidth")
    expect(view.chart("classes").get_by_text("III, differentiated", exact=True)).to_be_visible()

    _, *rows = rows_of(view.download("CSV", "roc"))
    for row in rows:
        predicted = logits.sigmoid() >= float(row[0])
        assert [int(row[5]), int(row[6])] == [(predicted & it).sum() for it in (truth, ~truth)]
    for at in (0, 3, len(rows) // 2, len(rows) - 2):
        view.root.get_by_label("Threshold", exact=True).fill(str(len(rows) - 1 - at))
        page.evaluate("new Promise(requestAnimationFrame)")
        assert float(view.root.locator(".nbm-threshold-value").inner_text()) == float(rows[at][0])


def test_each_head_shows_what_its_task_has(page):
    random = torch.Generator().manual_seed(0)
    noise = torch.randn(200, 5, generator=random).double()
    truth = torch.randn(200, 5, generator=random).double()
    parts = {"binary": 0, "multilabel": slice(1, 4), "regression": 4}
    outputs = {head: (truth + noise)[:, part] for head, part in parts.items()}
    targets = {head: (truth[:, part] > 0.3).double() for head, part in parts.items()}
    targets["regression"] = truth[:, 4]
    evaluation = {head: Evaluation(task=head) for head in parts}
    options = {"evaluation": evaluation, "goal": "validation/regression/mae"}
    view = open_tab(page, scored([{"outputs": outputs, "targets": targets}], **options))
    expect(view.root.get_by_label("Head")).to_have_value("regression")

    def show(head, *cards):
        view.root.get_by_label("Head").select_option(head)
        expect(view.root.locator("[data-chart]")).to_have_count(len(cards))
        assert all(view.chart(card).is_visible() for card in cards)
        return targets[head].numpy(), outputs[head]

    y, logits = show("binary", "confusion", "hardest", "classes", "precision_recall", "roc")
    assert check_threshold(view, y, logits.sigmoid().numpy()) == 0.5
    y, logits = show("multilabel", "hardest", "classes", "precision_recall", "roc")
    expect(view.root.get_by_title("Unknown for the guess")).to_have_count(1)
    view.root.get_by_label("Class of the curves").select_option("2")
    check_threshold(view, y[:, 2], logits[:, 2].sigmoid().numpy())
    by_label = np.transpose(sk.precision_recall_fscore_support(y, logits.numpy() > 0))
    assert numbers(cells(view.chart("classes"))) == pytest.approx(by_label, abs=6e-4)
    y, predicted = show("regression", "hardest")
    expected = [
        [sk.mean_absolute_error(y, each), sk.root_mean_squared_error(y, each)]
        for each in (predicted, np.full(200, y.mean()))
    ]
    assert results(view) == pytest.approx(np.array(expected), rel=1e-3)
    head, *rows = rows_of(view.download("CSV", "hardest"))
    errors = np.sort(np.abs(y - predicted.numpy()))[::-1][:100]
    assert [float(row[head.index("error")]) for row in rows] == pytest.approx(errors)


def test_a_pass_that_the_view_lacks_is_fetched_or_said_to_be_missing(open_page):
    passes = classified(np.linspace(0.5, 2, 40), classes=10)
    run = scored(passes)
    saved = open_page()
    saved.set_content(saved_bundle(run._reader)["text/html"])
    view = Dashboard(saved)
    view.open("Evaluation")
    view.root.get_by_label("Step of the pass").fill("1")
    expect_step(view, 2)
    expect(view.chart("confusion").locator("canvas")).to_be_visible()
    expect(view.chart("hardest")).to_contain_text("of 40 passes. run.dashboard() has all.")
    view.chart("hardest").get_by_role("button", name="Go to step 1").click()
    expect(view.chart("hardest")).to_contain_text("100 of 300")

    # The saved copy takes over from a view that had the pass.
    history, page = History.load(run._reader), open_page()
    view = Dashboard(page)
    for pass_bytes in (400_000, 0):
        page.evaluate(REPLACE_BODY, fragment(history, Origin("view"), pass_bytes=pass_bytes))
        if pass_bytes:
            view.open("Evaluation")
            view.root.get_by_label("Step of the pass").fill("0")
        expect_step(view, 1)
        expect(view.chart("hardest")).to_contain_text("100 of 300")

    with joined_to_run(open_page(), nbmonitor.open_run("run.h5")) as view:
        view.open("Evaluation")
        for step in (2, 3, 4):
            view.root.get_by_label("Step of the pass").fill(str(step - 1))
            expect_step(view, step)
            expect(view.chart("hardest")).to_contain_text("100 of 300")
            shown = [int(row[0]) for row in cells(view.chart("hardest"))]
            assert shown == run.hardest(step=step)["position"].tolist()


def test_a_file_with_only_matrices_has_classes_and_a_baseline(page):
    run = nbmonitor.open_run(RELEASED)
    matrix = run.confusion_matrix().to_numpy()
    truth, predicted = np.repeat(np.indices(matrix.shape).reshape(2, -1), matrix.ravel(), axis=1)
    view = open_tab(page, run)
    labels, options = range(len(matrix)), {"zero_division": 0}
    by_class = sk.precision_recall_fscore_support(truth, predicted, labels=labels, **options)
    assert numbers(cells(view.chart("classes"))) == pytest.approx(np.transpose(by_class), abs=6e-4)
    average = "binary" if len(matrix) == 2 else "macro"
    expected = [
        [sk.accuracy_score(truth, each), sk.f1_score(truth, each, average=average, **options)]
        for each in (predicted, np.full_like(truth, matrix.sum(1).argmax()))
    ]
    assert results(view) == pytest.approx(np.array(expected), rel=1e-3)
    expect(view.root.locator("[data-chart]")).to_have_count(2)
