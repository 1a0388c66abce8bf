"""The page in a real browser, with the network off."""

import json
import math
import os
import re
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import numpy as np
import pytest
import tiny_agents
from scipy.spatial.distance import pdist
from simulated import simulate
from typer.testing import CliRunner
from written_runs import evaluations, write_run

import grouptune
from grouptune.commands import app
from grouptune.core.samples import SavedAnswer, SavedGroup
from grouptune.doctor.diagnose import diagnose
from grouptune.doctor.log import RunLog
from grouptune.doctor.readers import read_log
from grouptune.report.page import write_report
from grouptune.runs.samples import write_samples

MARKUP = "</script><img src=x onerror=document.title='run'><b>{{ 7*7 }}<!--"
COLOURED_PIXELS = """charts.map(({ plot: { ctx } }) => {
    const { data } = ctx.getImageData(0, 0, ctx.canvas.width, ctx.canvas.height);
    return data.filter((red, at) => at % 4 == 0 && data[at + 3] > 200 && Math.abs(red - data[at + 2]) > 60).length;
})"""
# The colour of the canvas at a step, and at a value or at some pixels below the chart's "top" or "foot".
PIXEL = """(figure, [step, level, below]) => {
    const { plot } = chartAt(figure);
    const { top, height } = plot.bbox;
    const y = { top, foot: top + height }[level] ?? plot.valToPos(level, "y", true);
    return [...plot.ctx.getImageData(Math.floor(plot.valToPos(step, "x", true)), Math.floor(y + below), 1, 1).data];
}"""
PLACE = """(figure, step) => {
    figure.scrollIntoView({ block: "nearest" });
    const { plot } = chartAt(figure);
    const { x, y, height } = plot.over.getBoundingClientRect();
    return { x: x + plot.valToPos(step, "x"), y: y + height / 2 };
}"""
LEGEND = """(figure) => [...figure.querySelectorAll(".legend button")].map((entry) =>
    [".label", ".value", ".at"].map((part) => entry.querySelector(part).innerText))"""
# The metric, label, cursor's step, value and own step of every line, with the cursor at each of some steps.
READINGS = """(steps) => steps.flatMap((step) => {
    moveCursor(step);
    return [...document.querySelectorAll(".legend button[aria-pressed]")].map((entry) => {
        const [label, value, at] = [".label", ".value", ".at"].map((part) => entry.querySelector(part).textContent);
        return [entry.title.split(". Press")[0], label, step, value, at];
    });
})"""
WAITING_REWARD = """import pathlib, time
def letters(completions, trainer_state, **_):
    folder, step = pathlib.Path({folder!r}), trainer_state.global_step
    if step in (2, 4) and len(completions) > 3:  # so not in an evaluation
        (folder / f"waits at {{step}}").touch()
        while not (folder / f"go on from {{step}}").exists():
            time.sleep(0.05)
    return [sum(map(str.isalpha, answer[0]["content"])) / 6 for answer in completions]
"""
STEPS = "(figure) => ['min', 'max'].map((end) => chartAt(figure).plot.scales.x[end])"
IS_IN_SIGHT = """(element) => {
    const { left, right, top, height } = element.getBoundingClientRect();
    return [left + 1, right - 1].every((x) => element.contains(document.elementFromPoint(x, top + height / 2)));
}"""
PAINTED = """(element) => {
    const context = new OffscreenCanvas(1, 1).getContext("2d");
    context.fillStyle = getComputedStyle(element).color;
    context.fillRect(0, 0, 1, 1);
    return [...context.getImageData(0, 0, 1, 1).data];
}"""
COLOUR = "(element) => getComputedStyle(element).color"


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        (pytest.fail if os.environ.get("GROUPTUNE_TEST_BROWSER") else pytest.skip)("chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def show(browser, tmp_path):
    """Opens the report of some logs, or else the one that is there. A message, error or request fails the test."""
    complaints, pages = [], []

    def show(*logs, file=tmp_path / "report.html", **options):
        if logs:
            write_report([diagnose(log) for log in logs], file)
        pages.append(page := browser.new_page(offline=True, **options))
        page.on("console", lambda message: "willReadFrequently" in message.text or complaints.append(message.text))
        page.on("pageerror", complaints.append)
        page.on("request", lambda request: request.url.split("?")[0] == file.as_uri() or complaints.append(request.url))
        page.goto(file.as_uri())
        return page

    yield show
    for page in pages:
        page.close()
    assert complaints == []


def chart(page, title):
    return page.locator(f"#curves figure:has(figcaption bdi:text-is({json.dumps(title)}))")


def point_at(figure, step):
    """Returns the step that the chart then names, and each line's label, value and own step."""
    figure.page.mouse.move(**figure.evaluate(PLACE, step))
    return int(figure.locator(".step").inner_text().removeprefix("step ").replace(",", "")), figure.evaluate(LEGEND)


def steps_in_view(page):
    """The range of steps that all charts of the grid show."""
    scales = "charts.filter((chart) => chart.figure.closest('#curves')).map(({ plot }) => plot.scales.x)"
    [steps] = {
        (scale["min"], scale["max"]) for scale in page.evaluate(f"{scales}.map(({{ min, max }}) => ({{ min, max }}))")
    }
    return steps


def figures(page):
    return [own.split("\n") for own in page.locator(".figures div:visible").all_inner_texts()]


def number(text):
    return float(text.replace(",", "").replace("∞", "inf"))


def log_of(rows, path="run"):
    return RunLog.from_state({"log_history": rows}, path)


def with_rewards(steps, path="run", **slopes):
    """An RL log in which each reward is its slope times the step."""
    rows = [{f"rewards/{name}/mean": slope * step for name, slope in slopes.items()} for step in range(1, steps + 1)]
    return log_of([row | {"reward": sum(row.values())} for row in rows], path)


def answered(row, text, reward, gold="joy"):
    return SavedGroup(row, f"Question {row}", [SavedAnswer(text, 1, "end", reward, {}, {})], gold={"label": gold})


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
    assert len(pixels) == page.locator("figure:visible").count() >= 10
    assert min(pixels) > 50


def test_a_finding_is_marked_from_its_first_step(show):
    log = simulated("gradient_growth")
    onset, figure = diagnose(log).findings[0].steps[0], show(log).locator(".finding figure").first
    assert [figure.evaluate(PIXEL, [step, "top", -2])[3] for step in (onset - 20, onset + 20, 195)] == [0, 255, 255]


def test_pointing_reads_only_values_from_that_step_or_near_it(show):
    rows = [{"step": step, "loss": 3 - step / 2e4} for step in range(100, 37_621, 100)]
    page = show(log_of(rows + [{"step": 6270 * epoch, "eval_loss": 2 - epoch / 100} for epoch in range(1, 7)]))
    loss = chart(page, "Loss")
    assert loss.evaluate(LEGEND) == [["loss", "1.12", "at 37,600"], ["loss, held out", "1.94", ""]]
    for wanted, held_out in ((100, ["-", ""]), (6500, ["1.99", "at 6,270"]), (9400, ["-", ""])):
        step, lines = point_at(loss, wanted)
        assert step == pytest.approx(wanted, abs=100)
        assert lines == [["loss", f"{3 - step / 2e4:.4g}", ""], ["loss, held out", *held_out]]


def assert_page_agrees(page, file):
    """Every value that a legend shows at 30 steps, and every figure of the header, is in the log that `file` holds."""
    logged, step = defaultdict(dict), 0
    for row in json.loads(file.read_bytes())["log_history"]:
        step = row.get("step", step + 1)
        for name, value in row.items():
            logged[name][step] = math.nan if value is None else value
    steps = sorted(logged["step"])
    readings = page.evaluate(READINGS, steps[:: math.ceil(len(steps) / 30)])
    for name, label, step, text, own_step in readings:
        if label == "all tied":  # inferred from the spread
            continue
        if text == "-":
            assert step not in logged[name], (name, step)
            continue
        own_step = int(own_step.removeprefix("at ").replace(",", "") or step)
        value = float(logged[name][own_step]) * (-1 if (name, label) == ("entropy_loss", "entropy") else 1)
        assert number(text.partition(" ±")[0]) == pytest.approx(value, rel=6e-4, nan_ok=True), (name, step)
        assert abs(own_step - step) <= max(steps[-1] / 20, np.diff(sorted(logged[name])).max(initial=0) / 2)
    names = {label: name for name, label, *_ in readings}
    for label, values, basis in figures(page):
        basis = basis.partition(", standard")[0].replace(",", "")
        spans = [[int(own) for own in span if own] for span in re.findall(r"(\d+)-?(\d*)", basis)]
        rows = logged[names[label]].items()
        means = [np.nanmean([float(value) for step, value in rows if span[0] <= step <= span[-1]]) for span in spans]
        assert list(map(number, values.split(" → "))) == pytest.approx(means, rel=6e-3, nan_ok=True), label
    return len(readings)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["consulting", "detection", "emotion", "maths", "supervised"])
def test_the_numbers_on_the_page_of_a_real_log_are_the_logs(show, real_data, name):
    file = real_data.parent / "logs" / "reference" / f"{name}.json"
    page = show(read_log(file))
    assert assert_page_agrees(page, file) > 100
    assert figures(page)


def test_a_run_that_has_ended_has_no_values(show):
    reward = chart(show(with_rewards(50, "runs/a/trainer_state.json", x=1), with_rewards(138, "runs/b", x=2)), "Reward")
    assert reward.evaluate(LEGEND) == [["a x", "50", "at 50"], ["b x", "276", ""]]
    assert point_at(reward, 50) == (50, [["a x", "50", ""], ["b x", "100", ""]])
    assert point_at(reward, 51) == (51, [["a x", "-", ""], ["b x", "102", ""]])


def test_each_card_and_line_of_a_comparison_names_its_run_and_reward(show):
    page = show(with_rewards(40, "a", task=1, format=0), with_rewards(40, "b", format=2, task=0, style=3))
    assert point_at(chart(page, "Reward: task"), 10)[1] == [["a task", "10", ""], ["b task", "0", ""]]
    assert point_at(chart(page, "Reward: format"), 10)[1] == [["a format", "0", ""], ["b format", "20", ""]]
    assert point_at(chart(page, "Reward: style"), 10)[1] == [["b style", "30", ""]]
    colours = set()
    for place, name in enumerate("ab"):
        card = page.locator(f"#run-{place} .finding:has(figure)").first
        assert card.locator(".owner").inner_text() == name
        assert card.locator("figure").first.evaluate(LEGEND)[0][0].startswith(f"{name} ")
        swatches = [
            card,
            page.locator("#ranking tbody tr").nth(place),
            chart(page, "Reward").locator("button").nth(place),
        ]
        colours |= {(name, own.locator(".swatch").first.evaluate(COLOUR)) for own in swatches}
    assert len(colours) == len({colour for _, colour in colours}) == 2


def test_a_table_ranks_the_runs_beside_their_settings(show, tmp_path):
    runs = [write_run(tmp_path / f"r{n}", evaluations([0.05, n / 10]), {"seed": 100 + n}) for n in range(10)]
    page = show(*map(read_log, runs))
    table = [[cell.strip() for cell in row.split("\t")] for row in page.locator("#ranking tr").all_inner_texts()]
    assert table[0] == ["run and verdict", "held-out reward", "seed", "at step", "before training", "steps"]
    assert [[name.split()[0], *cells] for name, *cells in table[1:]] == [
        [f"{10 - n}r{n}", f"{n / 10:g} ± 0.01", f"{100 + n}", "10", "0.05", "10"] for n in range(10)[::-1]
    ]


def test_each_figure_of_the_header_says_what_it_is(show):
    rows = [{"step": step, "loss": 200 - step} for step in range(1, 101)]
    assert figures(show(log_of([*rows, {"step": 50, "eval_loss": 1.93}]))) == [
        ["loss, held out", "1.93", "step 50"],
        ["loss", "197 → 107", "mean of steps 1-5 → 86-100"],
    ]
    assert figures(show(log_of(rows[:3] + evaluations([1.934, 1.931], "eval_loss")))) == [
        ["loss, held out", "1.934 → 1.931", "step 0 → step 10, standard errors 0.01 and 0.01"],
        ["loss", "199 → 198", "step 1 → mean of steps 2-3"],
    ]


def test_a_stretch_of_nan_is_marked(show):
    rows = [{"loss": 2 - step / 100 if step <= 80 else math.nan, "grad_norm": math.inf} for step in range(1, 101)]
    page = show(log_of(rows))
    loss = chart(page, "Loss")
    assert figures(page) == [["loss", "1.97 → NaN", "mean of steps 1-5 → step 100"]]
    assert loss.locator(".note").inner_text() == "loss is NaN in 20 of 100 rows, from step 81 to the end."
    assert [point_at(loss, step)[1][0][1] for step in (80, 81, 100)] == ["1.2", "NaN", "NaN"]
    assert [loss.evaluate(PIXEL, [step, "foot", -3])[3] == 255 for step in (75, 85, 99)] == [False, True, True]
    assert point_at(chart(page, "Gradient norm"), 50)[1] == [["grad_norm", "∞", ""]]


def test_zeros_on_a_log_scale_are_shown_and_counted(show):
    norm = chart(
        show(log_of([{"grad_norm": 0 if 100 < step <= 427 else step} for step in range(1, 501)])), "Gradient norm"
    )
    assert "grad_norm is 0 in 327 of 500 rows" in norm.locator(".note").inner_text()
    assert point_at(norm, 250)[1] == [["grad_norm", "0", ""]]
    assert [norm.evaluate(PIXEL, [step, "foot", -4])[3] > 128 for step in (150, 350, 470)] == [True, True, False]


def test_each_reward_has_its_held_out_curve_with_standard_errors(show):
    scores = {"task": [0.2, 0.4, 0.6], "format": [0.5, 0.9, 0.95]}
    rows = [
        {"step": 10 * n, "reward": 1, f"eval_rewards/{name}/mean": score, f"eval_rewards/{name}/stderr": score / 4}
        for name, own in scores.items()
        for n, score in enumerate(own)
    ]
    page = show(log_of(rows))
    for name, (_, score, _) in scores.items():
        figure = chart(page, f"Reward: {name}")
        assert point_at(figure, 10)[1] == [[f"{name}, held out", f"{score} ± {score / 4:.2g}", ""]]
        red, _, blue, _ = figure.evaluate(PIXEL, [10, 0.8 * score, 0])  # within the bar
        assert red > blue + 100
        red, _, blue, _ = figure.evaluate(PIXEL, [10, 0.7 * score, 0])
        assert red <= blue


def test_no_reward_metric_or_path_is_left_out(show, tmp_path):
    rewards = {f"rewards/r{n}/mean": n for n in range(12)}
    run = write_run(tmp_path / "a", [rewards | {"reward": 66, "mine": 7 * step} for step in (1, 2)] + [{"once": 5}])
    paths = [run, tmp_path / "absent", write_run(tmp_path / "b", [])]
    CliRunner().invoke(app, ["doctor", *map(str, paths), "--html", str(tmp_path / "report.html")])
    page = show()
    assert [chart(page, f"Reward: r{n}").evaluate(LEGEND)[0][:2] for n in range(12)] == [
        [f"a r{n}", f"{n}"] for n in range(12)
    ]
    assert f"{tmp_path / 'absent'}: No such file" in page.inner_text("#unreadable")
    assert page.inner_text(".no-curves").startswith("b. This log has no curves")
    page.click("#other-metrics summary")
    chart(page, "mine").locator("canvas").wait_for()
    assert chart(page, "mine").evaluate(LEGEND) == [["a mine", "14", ""]]
    assert page.locator("#other-metrics tbody tr").inner_text().split() == ["once", "5", "step", "3"]


def test_dragging_zooms_every_chart(show):
    page = show(simulated("reward_flat"))
    point_at(reward := chart(page, "Reward"), 50)
    page.mouse.down()
    point_at(reward, 100)
    page.mouse.up()
    assert steps_in_view(page) == pytest.approx((50, 100), abs=1)
    page.click("#reset")
    assert steps_in_view(page) == (1, 200)


def test_fingers_read_and_zoom(show):
    page = show(with_rewards(101, x=1), has_touch=True, is_mobile=True, viewport={"width": 390, "height": 740})
    reward, screen = chart(page, "Reward"), page.context.new_cdp_session(page)

    def touch(*moments):
        """Each moment has the step under each finger, in the view from before the gesture."""
        places = [[reward.evaluate(PLACE, step) for step in steps] for steps in moments]
        for kind, fingers in zip(["Start", *["Move"] * len(places[1:]), "End"], [*places, []], strict=True):
            screen.send("Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": fingers})

    touch([30])
    assert (reward.evaluate(LEGEND), steps_in_view(page)) == ([["x", "30", ""]], (1, 101))
    touch([41, 61], [36, 66], [31, 71])
    assert steps_in_view(page) == pytest.approx((26, 76), abs=1)
    touch([40], [50], [60])
    assert steps_in_view(page) == pytest.approx((40, 60), abs=1)


def test_keys_read_and_zoom(show):
    page = show(with_rewards(101, x=2))
    reward = chart(page, "Reward")
    while not page.evaluate("document.activeElement.matches('#curves .plot')"):
        page.keyboard.press("Tab")
    for keys, steps, value in (
        ("+", (26, 76), "152"),
        ("Home ArrowRight", (1, 51), "4"),
        ("End Shift+ArrowLeft ArrowLeft", (51, 101), "188"),
        ("-", (1, 101), "188"),
        ("+ + 0", (1, 101), "188"),
    ):
        for key in keys.split():
            page.keyboard.press(key)
        assert (steps_in_view(page), reward.evaluate(LEGEND)[0][1]) == (steps, value)


def test_the_header_and_the_doctor_give_one_figure_for_where_a_reward_ends(show):
    rewards = np.random.default_rng(0).normal(np.linspace(0.1, 0.7, 700), 0.05).clip(0, 1).tolist()
    for own in (rewards, rewards[-3:], [*rewards[:-3], math.nan, *rewards[-2:]]):
        page = show(log_of([{"reward": reward, "rewards/accuracy/mean": reward} for reward in own]))
        [(_, values, _)] = figures(page)
        assert set(re.findall(r"ends at ([\d.]*\d)", page.inner_text("main"))) == {values.split(" → ")[1]}


@pytest.mark.slow
@pytest.mark.parametrize("rows", [700, 20_000])
def test_each_logged_step_of_any_metric_has_a_value_at_any_zoom(show, rows):
    page = show(log_of([{"loss": math.sin(step), "mine": math.cos(step)} for step in range(1, rows + 1)]))
    page.click("#other-metrics summary")
    chart(page, "mine").locator("canvas").wait_for()
    page.evaluate("zoom([300, 340], pageRange())")
    for name, _, step, value, at in page.evaluate(READINGS, list(range(300, 341))):
        own = int(at.removeprefix("at ") or step)
        assert abs(own - step) <= (0 if rows == 700 else 20)  # a long curve is thinned, and names the nearest step
        assert float(value) == pytest.approx(math.cos(own) if name == "mine" else math.sin(own), abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("width", [375, 700])
def test_a_narrow_table_shows_every_verdict_whole(show, tmp_path, width):
    keys = ["seed", "optimizer.learning_rate", "optimizer.warmup_steps"]
    runs = [write_run(tmp_path / f"r{n}", evaluations([0.05, n / 10]), dict.fromkeys(keys, n)) for n in range(3)]
    page = show(*map(read_log, runs), viewport={"width": width, "height": 2000})
    for scroll in (0, 9999):
        page.locator("#ranking .table").evaluate("(table, scroll) => table.scrollLeft = scroll", scroll)
        cells = page.locator("#ranking .verdict" + ", #ranking td" * (width == 375))
        assert cells.count() >= 3
        assert all(cell.evaluate(IS_IN_SIGHT) for cell in cells.all())


@pytest.mark.slow
@pytest.mark.parametrize("width", [375, 700])
def test_narrow_answers_are_wide_enough_and_show_both_ends_of_a_prompt(show, tmp_path, width):
    turns = [("assistant", "word " * 40), ("user", ""), ("assistant", " \n")]
    messages = [{"role": role, "content": content, "reward": 0.125} for role, content in turns]
    answers = [SavedAnswer("", 1, "end", 1, {}, {}, messages=messages), SavedAnswer("", 1, "end", 0, {}, {})]
    groups = [SavedGroup(0, "First line\n" + "a rule\n" * 90 + "The question?", answers, gold={"solution": "so " * 40})]
    for step in (0, 20):
        write_samples(tmp_path, "eval", step, groups)
    page = show(run_with_samples(tmp_path, groups), viewport={"width": width, "height": 740})
    assert min(own.bounding_box()["width"] for own in page.locator(".group pre:visible").all()) > 35 * 7.8
    assert page.locator(".sampled .blank").all_inner_texts() == ["empty", "only white space", "empty"]
    prompt = page.locator(".sampled .prompt")
    assert prompt.evaluate("box => box.scrollHeight == box.clientHeight && box.clientHeight < 200")
    assert re.fullmatch(r"First line\n.*more characters.*The question\?", prompt.inner_text(), re.DOTALL)
    prompt.locator("summary").click()
    assert prompt.inner_text().count("a rule") == 90


@pytest.mark.slow
@pytest.mark.parametrize(("count", "scheme", "least"), [(8, "light", 55), (9, "dark", 55), (24, "light", 30)])
def test_every_run_has_a_colour_that_can_be_told_from_the_others(show, count, scheme, least):
    page = show(*(with_rewards(3, f"r{n}", x=n) for n in range(count)), color_scheme=scheme)
    colours = np.array([swatch.evaluate(PAINTED) for swatch in chart(page, "Reward").locator(".swatch").all()])
    assert len(colours) == count
    assert pdist(colours).min() > least


def test_a_chart_spans_only_the_runs_that_it_shows(show):
    page = show(with_rewards(40, "short", x=1, own=1), with_rewards(700, "long", x=2, y=1))
    both, own = chart(page, "Reward"), chart(page, "Reward: own")
    assert (both.evaluate(STEPS), own.evaluate(STEPS)) == ([1, 700], [1, 40])
    page.evaluate("zoom([20, 300], pageRange())")
    assert (both.evaluate(STEPS), own.evaluate(STEPS)) == ([20, 300], [20, 40])
    page.click("#reset")
    both.locator("button").nth(1).click()
    assert both.evaluate(STEPS) == [1, 40]


@pytest.mark.slow
@pytest.mark.parametrize("others", [[], [with_rewards(900, "long", x=1)]])
@pytest.mark.parametrize("code", ["gradient_growth", "dead_reward"])
def test_arrow_keys_keep_a_findings_zoom(show, code, others):
    page = show(simulated(code), *others)
    card = page.locator(f"#run-0-{code}")
    card.locator("[data-zoom]").click()
    zoomed = page.evaluate("view.zoom")
    for keys in ("ArrowRight ArrowRight ArrowLeft", "ArrowLeft ArrowLeft End ArrowRight Home"):
        for key in keys.split():
            card.locator(".plot").first.press(key)
        now = page.evaluate("view.zoom")
        assert now == zoomed if "End" not in keys else np.ptp(now or 0) == pytest.approx(np.ptp(zoomed or 0))


def test_the_labels_of_both_axes_are_exact_at_any_zoom(show):
    rows = [
        {"step": 1_230_000 + n, "loss": 123_456 + n / 8, "grad_norm": 1, "lr": 1e-5 + n * 1e-10} for n in range(500)
    ]
    page = show(log_of([{"step": 1, "grad_norm": 1}, *rows]))
    for steps in (None, [1_230_100, 1_230_400], [1_230_100, 1_230_104]):
        page.evaluate("steps => zoom(steps, pageRange())", steps)
        for ticks, labels in page.evaluate(
            "charts.flatMap(({ plot }) => plot.axes.map((a) => [a._splits, a._values]))"
        ):
            read = [number(label.replace("K", "e3").replace("M", "e6")) for label in labels]
            assert read == pytest.approx(ticks, rel=1e-12, abs=0)


def test_the_same_held_out_rows_before_and_after_are_one_press_from_the_top(show, tmp_path):
    write_samples(
        tmp_path, "eval", 0, [answered(row, f"old {row}", float(row == 8), f"gold {row}") for row in range(10)]
    )
    write_samples(tmp_path, "eval", 10, [answered(row, "between", 0) for row in range(10)])
    write_samples(
        tmp_path, "eval", 20, [answered(row, f"new {row}", float(row < 7), f"gold {row}") for row in range(10)]
    )
    page = show(run_with_samples(tmp_path, [answered(0, "anger", 0)]), viewport={"width": 800, "height": 400})
    page.click("nav a:text('Answers')")
    assert 0 < page.locator(".held-out h2").bounding_box()["y"] < 150
    assert "of 10 rows, 7 score higher, 1 lower and 2 the same" in page.inner_text(".held-out")
    shown = [row.locator("pre").all_inner_texts() for row in page.locator(".held-out .group").all()]
    assert shown == [[f"Question {n}", f"gold {n}", f"old {n}", f"new {n}"] for n in (0, 1, 2, 3, 4, 5, 6, 8)]
    assert page.locator(".held-out h3").all_inner_texts()[:2] == ["Before training", "After step 20"]
    assert page.locator(".sampled pre").all_inner_texts() == ["Question 0", "joy", "anger"]


@pytest.mark.slow
def test_a_page_from_a_web_server_follows_the_run_too(browser, tmp_path):
    def write(steps):
        log = with_rewards(steps, x=1)
        write_report([diagnose(log)], tmp_path / "report.html", is_training=True)

    write(5)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        with browser.new_page() as page:
            page.goto(f"http://127.0.0.1:{server.server_port}/report.html#curves")
            write(9)
            page.get_by_text("RL run, 9 steps").wait_for()
            assert chart(page, "Reward").evaluate(LEGEND) == [["x", "9", ""]]
        server.shutdown()


@pytest.mark.slow
def test_an_open_page_follows_the_run_and_keeps_the_readers_place(show, tmp_path):
    def train_to(steps, is_training=True):
        for step in range(1, steps + 1, 7):
            write_samples(tmp_path, "train", step, [answered(row, f"at {step}", 0) for row in range(6)])
        log = replace(with_rewards(steps, x=1, dead=0), folder=tmp_path)
        write_report([diagnose(log)], tmp_path / "report.html", is_training=is_training)

    train_to(12)
    page = show(viewport={"width": 1000, "height": 400})
    reward = chart(page, "Reward")
    chart(page, "Reward: x").locator("button").click()
    reward.locator(".plot").press("+")
    place, steps, history = reward.bounding_box(), steps_in_view(page), page.evaluate("history.length")
    train_to(60)
    page.locator("#run-0-dead_reward").wait_for()  # a new finding, above what is in view
    assert (reward.bounding_box(), steps_in_view(page)) == (pytest.approx(place, abs=1), steps)
    assert chart(page, "Reward: x").locator("button").get_attribute("aria-pressed") == "false"
    page.keyboard.press("0")
    assert (steps_in_view(page), reward.evaluate(LEGEND)) == ((1, 60), [["reward", "60", ""]])

    answer = page.locator("#sampled-0-57 pre").nth(9)  # a step that the next selection leaves out
    answer.scroll_into_view_if_needed()
    place = answer.bounding_box()
    train_to(100, is_training=False)
    page.locator("#training").wait_for(state="detached")
    assert figures(page)[0][1] == "3 → 93"
    assert (answer.bounding_box(), page.evaluate("history.length")) == (pytest.approx(place, abs=1), history)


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


def test_control_characters_are_written_out(show, tmp_path):
    text, written = "a\u202eb\u2067\x1b\x00\ud800", r"a\u202eb\u2067\x1b\x00\ud800"
    log = run_with_samples(tmp_path / "run\u202e", [answered(0, text, 0, gold=text)], reward=text)
    page = show(log, with_rewards(20, x=1))
    for place in (".evidence", "figcaption:has-text('Reward: a')", ".gold-answer", ".answer pre", ".run .figures"):
        assert written in page.locator(place).first.inner_text()
    assert r"run\u202e" in page.title()
    assert not set("\u202e\u2067\x1b\x00") & set((tmp_path / "report.html").read_text(encoding="utf-8"))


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
    assert page.inner_text(".left-out") == "train-000002.jsonl cannot be read."


def test_a_huge_run_gives_a_small_page_that_keeps_its_spike(show, tmp_path):
    answers = [SavedAnswer(f"{n} " * 2000, 9, "end", n, {"label": n}, {}) for n in range(12)]
    folder = run_with_samples(tmp_path, [SavedGroup(0, "Go", answers)] * 10, range(1, 9)).folder
    rows = [{"step": step, "loss": 50 if step == 61_234 else 2 - step / 1e5} for step in range(1, 100_001)]
    (folder / "trainer_state.json").write_text(json.dumps({"log_history": rows}))
    page = show(read_log(folder))
    assert (tmp_path / "report.html").stat().st_size < 600_000
    assert page.evaluate("charts[0].plot.data[1][charts[0].plot.data[0].indexOf(61234)]") == 50
    assert "of the 100,000 rows of loss are drawn" in chart(page, "Loss").inner_text()
    for omission in ("4 of the 8 steps", "6 of 10 groups", "More answers, not shown: 4"):
        assert omission in page.inner_text(".sampled")


@pytest.mark.parametrize(
    "rows", [[], [{"step": 1, "loss": 1, "grad_norm": 0}], [{"grad_norm": 1e-320}, {"grad_norm": 1e308}]]
)
def test_a_log_with_next_to_nothing_still_gives_a_page(show, rows):
    assert show(RunLog.from_state({"log_history": rows}, "run")).inner_text("h1") == "Too short to judge"


def test_boxes_are_drawn_on_their_images_at_the_start_and_the_end(show, photo_project, monkeypatch):
    monkeypatch.setattr("grouptune.data.chat.codec.Codec.decode", lambda *_: "[500, 0, 1200, 250]")
    run = grouptune.train(photo_project, "data.eval=train.jsonl", "data.eval_trained_rows=true").model_dir.parent
    page = show(read_log(run))
    for title in ("Before training", "After step 2"):
        figure = page.locator(f".held-out .group >> nth=0 >> .side:has(h3:text-is('{title}')) .photo")
        assert figure.locator("img").evaluate("image => [image.naturalWidth, image.naturalHeight]") == [40, 24]
        place = figure.locator("img").bounding_box()
        for kind, expected in (("gold", [4, 6, 16, 12]), ("predicted", [20, 0, 20, 6])):
            drawn = figure.locator(f"rect.{kind}").evaluate("box => box.getBoundingClientRect().toJSON()")
            found = [drawn["x"] - place["x"], drawn["y"] - place["y"], drawn["width"], drawn["height"]]
            assert found == pytest.approx(expected, abs=0.1)


@pytest.mark.slow
def test_a_page_opened_from_disk_follows_a_real_run_to_its_end(show, project):
    folder = project.parent
    (folder / "my_rewards.py").write_text(WAITING_REWARD.format(folder=str(folder)))
    command = [sys.executable, "-m", "grouptune", "train", project, "run.steps=8", "run.save_every=2"]
    with subprocess.Popen(command) as training:
        try:
            while not (folder / "waits at 2").exists():
                assert training.poll() is None
                time.sleep(0.1)
            page = show(file=folder / "run" / "report.html")
            page.set_default_timeout(300_000)
            assert "RL run, 2 of 8 steps" in page.inner_text("header")
            chart(page, "Reward").locator("button").first.click()
            (folder / "go on from 2").touch()
            page.get_by_text("RL run, 4 of 8 steps").wait_for()
            assert page.inner_text("#training").startswith("Training, as of")
            (folder / "go on from 4").touch()
            page.locator("#training").wait_for(state="detached")
            assert training.wait() == 0
        finally:
            training.kill()
    assert "RL run, 8 steps" in page.inner_text("header")
    assert chart(page, "Reward").locator("button").first.get_attribute("aria-pressed") == "false"
    assert page.locator(".held-out h3").all_inner_texts()[:2] == ["Before training", "After step 8"]
    assert assert_page_agrees(page, folder / "run" / "trainer_state.json") > 100


@pytest.mark.slow
def test_the_page_of_a_real_sweep_ranks_its_runs_by_their_logs(show, project, tmp_path):
    assert CliRunner().invoke(app, ["sweep", str(project), "optimizer.learning_rate=1e-6,1e-2,3e-2"]).exit_code == 0
    runs = sorted((project.parent / "run-sweep").iterdir())
    CliRunner().invoke(app, ["doctor", *map(str, runs), "--html", str(tmp_path / "report.html")])
    page, scores = show(), {run.name: read_log(run)["eval_reward"].values[-1] for run in runs}
    names = page.locator("#ranking tbody a").all_inner_texts()
    assert [scores[name] for name in names] == sorted(scores.values(), reverse=True)
    shown = [number(text.split(" ±")[0]) for text in page.locator("[data-label='held-out reward']").all_inner_texts()]
    assert shown == pytest.approx([scores[name] for name in names], rel=6e-3)
    assert page.locator("td.setting").all_inner_texts() == [name.partition("=")[2] for name in names]
    legend = chart(page, "Reward, held out").evaluate(LEGEND)
    assert {label.split()[0]: number(value.split()[0]) for label, value, _ in legend} == pytest.approx(scores, rel=6e-4)
    assert page.locator(".held-out").count() == 3


@pytest.mark.slow
def test_the_conversations_of_a_real_run_are_shown_turn_by_turn(show, tmp_path, model_folder):
    grouptune.train(tiny_agents.recipe(tmp_path, model_folder, {"use": tiny_agents.Echo, "eval_episodes": 2}))
    page = show(file=tmp_path / "run" / "report.html", viewport={"width": 375, "height": 740})
    last = sorted((tmp_path / "run" / "samples").glob("eval-*"))[-1]
    messages = json.loads(last.read_text().splitlines()[0])["answers"][0]["messages"]
    shown = page.locator(".held-out .group").first.locator(".side").last.locator(".message")
    assert shown.locator("> span").all_inner_texts() == [message["role"] for message in messages]
    assert shown.locator("> b").all_inner_texts() == [
        f"{m['reward']:g}" if m["reward"] is not None else "" for m in messages
    ]
    assert shown.nth(1).locator("pre").inner_text() == messages[1]["content"]
    assert len(messages) >= 5
    assert page.evaluate("document.documentElement.scrollWidth") <= 375


@pytest.mark.slow
def test_a_comparison_shows_the_rows_that_changed_with_their_pictures(show, photo_project, tmp_path, monkeypatch):
    monkeypatch.setattr("grouptune.rollouts.previews.SHOWN_GROUPS", 0)  # as for rows after the first few
    overrides = "data.eval=train.jsonl", "data.eval_trained_rows=true", "optimizer.learning_rate=0.1"
    run = grouptune.train(photo_project, *overrides).model_dir.parent
    reward = grouptune.compare(run, html=tmp_path / "report.html")["overall"]["reward"]
    page = show(viewport={"width": 1100, "height": 800})
    assert f"to {reward['b']:.3g} on {reward['rows']} rows" in page.inner_text("h1")
    assert [page.locator(f"#{own} .group").count() for own in ("gains", "losses")] == [
        reward["higher"],
        reward["lower"],
    ]
    sides = page.locator(".group").first.locator(".side")
    left, right = (own.locator("img").bounding_box() for own in sides.all())
    assert (left["y"], left["width"]) == (right["y"], 40)
    assert left["x"] < right["x"]


def test_markup_in_place_of_an_image_stays_text(tmp_path):
    group = SavedGroup(0, "Q", [SavedAnswer("A", 1, "length", 0, {}, {})], [f'">{MARKUP}'])
    file = tmp_path / "page.html"
    log = run_with_samples(tmp_path, [group])
    write_report([diagnose(log)], file)
    assert "<img src=x" not in file.read_text(encoding="utf-8")
