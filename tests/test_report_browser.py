"""The page in a real browser, with the network off."""

import json
import math
import os
import shutil

import pytest
from simulated import simulate

import grouptune
from grouptune.doctor.diagnose import diagnose
from grouptune.report.page import write_report
from grouptune.runlog.reading import RunLog, read_log
from grouptune.runlog.samples import SavedAnswer, SavedGroup, write_samples

MARKUP = "</script><img src=x onerror=document.title='run'><b>{{ 7*7 }}<!--"
COLOURED_PIXELS = """plots.map(({ ctx }) => {
    const { data } = ctx.getImageData(0, 0, ctx.canvas.width, ctx.canvas.height);
    return data.filter((red, at) => at % 4 == 0 && data[at + 3] > 200 && Math.abs(red - data[at + 2]) > 60).length;
})"""
ARE_MARKED = """(steps) => {
    const [plot] = plots;
    const { data } = plot.ctx.getImageData(0, plot.bbox.top - 2, plot.ctx.canvas.width, 1);
    return steps.map((step) => data[4 * Math.round(plot.valToPos(step, "x", true)) + 3] > 0);
}"""


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        (pytest.fail if os.environ.get("GROUPTUNE_TEST_BROWSER") else pytest.skip)("chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def show(browser, tmp_path):
    """Opens the report of some logs. Any console message, error or request fails the test."""
    file, complaints, pages = tmp_path / "report.html", [], []

    def show(*logs, **options):
        write_report([(log, diagnose(log)) for log in logs], file)
        pages.append(page := browser.new_page(offline=True, **options))
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", complaints.append)
        page.on("request", lambda request: request.url == file.as_uri() or complaints.append(request.url))
        page.goto(file.as_uri())
        return page

    yield show
    for page in pages:
        page.close()
    assert complaints == []


def simulated(case, steps=200, path="run"):
    return RunLog.from_state(simulate(case, 1, steps, 1), path)


def run_with_samples(folder, groups, steps=(1,), reward="label"):
    for step in steps:
        write_samples(folder, "train", step, groups)
    rows = [{"step": step, "reward": step / 20, f"rewards/{reward}/mean": 0} for step in range(1, 21)]
    (folder / "trainer_state.json").write_text(json.dumps({"log_history": rows}))
    return read_log(folder)


def test_the_verdict_comes_first_and_every_chart_draws(show):
    page = show(simulated("divergence/reward"))
    assert page.inner_text("h1").startswith("Training diverged")
    assert page.locator("h1").bounding_box()["y"] < page.locator("canvas").first.bounding_box()["y"]
    pixels = page.evaluate(COLOURED_PIXELS)
    assert len(pixels) == page.locator("figure").count() >= 10
    assert min(pixels) > 50


def test_a_finding_is_marked_from_its_first_step(show):
    log = simulated("gradient_growth")
    onset = diagnose(log).findings[0].steps[0]
    assert show(log).evaluate(ARE_MARKED, [onset - 20, onset + 20, 195]) == [False, True, True]


def test_pointing_reads_values_and_dragging_zooms_every_chart(show):
    log = simulated("reward_flat")
    page = show(log)
    box = page.locator(".u-over").first.bounding_box()
    page.mouse.move(box["x"] + box["width"] / 4, box["y"] + 50)
    page.wait_for_function("plots[0].legend.idx != null")
    step, value = page.locator(".u-value").all_inner_texts()[:2]
    assert int(step) == pytest.approx(50, abs=2)
    assert float(value) == pytest.approx(log["reward"].values[int(step) - 1], rel=1e-3)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + 50, steps=3)
    page.mouse.up()
    page.wait_for_function("plots.every(({ scales: { x } }) => Math.abs(x.min - 50) < 3 && Math.abs(x.max - 100) < 3)")
    page.click("#reset")
    page.wait_for_function("plots.every(({ scales: { x } }) => x.min == 1 && x.max == 200)")


def test_runs_are_overlaid_under_the_names_that_tell_them_apart(show):
    page = show(simulated("healthy/rl", 50, "runs/a/trainer_state.json"), simulated("truncation", 300, "runs/b"))
    assert page.locator(".grid figure").first.locator(".u-label:visible").all_inner_texts() == ["step", "a", "b"]
    assert page.locator("h1").count() == 2


@pytest.mark.parametrize(("scheme", "is_light"), [("light", True), ("dark", False)])
def test_both_colour_schemes_fit_a_phone(show, scheme, is_light):
    log = simulated("dead_reward", path="x" * 200)
    page = show(log, color_scheme=scheme, viewport={"width": 360, "height": 740})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert page.evaluate("getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0] > 128") == is_light


def test_markup_in_answers_names_and_paths_stays_text(show, tmp_path):
    answers = [SavedAnswer(MARKUP + "\ud800", 5, "length", 1.0, {MARKUP: 1.0}, {})]
    groups = [SavedGroup(0, [{"role": "user", "content": MARKUP}], answers)]
    page = show(run_with_samples(tmp_path / "<img src=x>", groups, reward=MARKUP))
    assert page.locator("img").count() == 0
    assert page.title() == "<img src=x> · grouptune doctor"
    for place in (".evidence", ".grid", ".prompt", ".answer pre", ".answer p"):
        assert MARKUP in page.locator(place).first.inner_text()


def test_answers_are_shown_by_group_with_each_reward(show, tmp_path):
    scores = [("no", 0.0), ("joy", 1.0), ("no", 0.0), ("?", math.nan)]
    answers = [SavedAnswer(text, 1, "end", reward, {"label": reward}, {}) for text, reward in scores]
    log = run_with_samples(tmp_path, [SavedGroup(0, "Name it", answers)])
    (tmp_path / "samples" / "train-000002.jsonl").write_text('{"row": 0, "prom')
    page = show(log)
    assert page.locator(".answer pre").all_inner_texts() == ["joy", "no", "?"]
    assert page.locator(".score").all_inner_texts() == ["1", "0", "unscored"]
    assert "label 1" in page.inner_text(".above")
    assert "sampled 2 times" in page.inner_text(".below")


def test_a_huge_run_gives_a_small_page_that_keeps_its_spike(show, tmp_path):
    answers = [SavedAnswer(f"{n} " * 2000, 9, "end", n, {"label": n}, {}) for n in range(12)]
    folder = run_with_samples(tmp_path, [SavedGroup(0, "Go", answers)] * 10, range(1, 9)).folder
    rows = [{"step": step, "loss": 50 if step == 61_234 else 2 - step / 1e5} for step in range(1, 100_001)]
    (folder / "trainer_state.json").write_text(json.dumps({"log_history": rows}))
    page = show(read_log(folder))
    assert (tmp_path / "report.html").stat().st_size < 600_000
    assert page.evaluate("plots[0].data[1][plots[0].data[0].indexOf(61234)]") == 50


@pytest.mark.parametrize(
    "rows", [[], [{"step": 1, "loss": 1, "grad_norm": 0}], [{"grad_norm": 1e-320}, {"grad_norm": 1e308}]]
)
def test_a_log_with_next_to_nothing_still_gives_a_page(show, rows):
    assert show(RunLog.from_state({"log_history": rows}, "run")).inner_text("h1") == "Too short to judge"


def test_boxes_are_drawn_on_their_images_at_the_start_and_the_end(show, photo_project, monkeypatch):
    monkeypatch.setattr("grouptune.data.codec.Codec.decode", lambda *_: "[500, 0, 1200, 250]")
    run = grouptune.train(photo_project, "data.eval=train.jsonl").model_dir.parent
    page = show(read_log(run))
    for title in ("eval, step 0", "eval, step 2"):
        page.click(f"summary:text-is('{title}')")
        figure = page.locator(f"details:has(summary:text-is('{title}')) .photo").first
        assert figure.locator("img").evaluate("image => [image.naturalWidth, image.naturalHeight]") == [40, 24]
        place = figure.locator("img").bounding_box()
        for kind, expected in (("gold", [4, 6, 16, 12]), ("predicted", [20, 0, 20, 6])):
            drawn = figure.locator(f"rect.{kind}").evaluate("box => box.getBoundingClientRect().toJSON()")
            found = [drawn["x"] - place["x"], drawn["y"] - place["y"], drawn["width"], drawn["height"]]
            assert found == pytest.approx(expected, abs=0.1)


def test_markup_in_place_of_an_image_stays_text(tmp_path):
    group = SavedGroup(0, "Q", [SavedAnswer("A", 1, "length", 0, {}, {})], [f'">{MARKUP}'])
    file = tmp_path / "page.html"
    log = run_with_samples(tmp_path, [group])
    write_report([(log, diagnose(log))], file)
    assert "<img src=x" not in file.read_text(encoding="utf-8")
