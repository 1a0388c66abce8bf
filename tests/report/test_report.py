import json
import math
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from simulated import simulate
from tiny_rewards import built
from typer.testing import CliRunner

import grouptune
from grouptune.commands import app
from grouptune.core.episodes import Prompt
from grouptune.doctor.diagnose import diagnose
from grouptune.doctor.log import RunLog, Series
from grouptune.report.command import sparkline
from grouptune.report.live import LiveReport
from grouptune.report.wording import describe_finding
from grouptune.rollouts.previews import gold_answer

HOSTILE = "[red]a[/b]\x1b[2J\x9b\ud800\u202e\u2066\u2028\nb"
FIRST_REPORT = """<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<link rel="icon" href="data:,">
<title>a, b · grouptune doctor</title>
<style>"""


def doctor(*arguments):
    return CliRunner().invoke(app, ["doctor", *map(str, arguments)])


def saved(file, state):
    file.write_text(json.dumps(state))
    return file


def with_a_dead_reward(name):
    return {"log_history": [{"step": step, "reward": 0, f"rewards/{name}/mean": 0} for step in range(1, 21)]}


@pytest.fixture
def logs(tmp_path):
    cases = {"healthy": "healthy/rl", "warning": "truncation", "error": "nonfinite"}
    return {name: saved(tmp_path / f"{name}.json", simulate(case, 1, 100, 1)) for name, case in cases.items()}


def test_json_is_one_strict_object_for_each_run(logs):
    result = doctor(*logs.values(), "--json")
    healthy, _, broken = (json.loads(line, parse_constant=pytest.fail) for line in result.stdout.splitlines())
    assert healthy == {"path": str(logs["healthy"]), "kind": "rl", "steps": 100, "findings": []}
    assert list(broken["findings"][0]) == ["code", "severity", "steps", "evidence", "advice", "actions", "explains"]
    assert (broken["kind"], broken["findings"][0]["steps"][1], result.exit_code) == ("supervised", 100, 0)


@pytest.mark.parametrize(("level", "statuses"), [("warning", [0, 1, 1]), ("error", [0, 0, 1])])
def test_fail_on_sets_the_exit_status(logs, level, statuses):
    assert [doctor(file, "--fail-on", level).exit_code for file in logs.values()] == statuses


def test_a_bad_file_gives_status_2_and_the_others_are_still_diagnosed(logs, tmp_path):
    (tmp_path / "empty.json").touch()
    result = doctor(tmp_path / "empty.json", logs["error"], "--json", "--fail-on=error", "--html", tmp_path / "r.html")
    assert result.exit_code == 2
    assert "empty.json is empty" in result.stderr
    assert json.loads(result.stdout)["findings"][0]["code"] == "nonfinite"
    assert "Values are not finite" in (tmp_path / "r.html").read_text(encoding="utf-8")


def test_a_report_is_not_written_over_a_log_or_a_folder(logs, tmp_path):
    before = logs["healthy"].read_bytes()
    for target in (logs["healthy"], tmp_path, logs["healthy"] / "report.html"):
        assert doctor("--html", target, logs["error"]).exit_code == 2
    assert logs["healthy"].read_bytes() == before


@pytest.mark.parametrize("name", ["recipe.toml", "index.html", "link.html", "pipe"])
def test_only_a_report_is_overwritten(logs, tmp_path, name):
    own = '<!DOCTYPE html>\n<html lang="en">\n<head><title>Mine</title></head>On the · grouptune doctor</title>'
    for file in ("recipe.toml", "index.html"):
        (tmp_path / file).write_text(own, encoding="utf-8")
    (tmp_path / "link.html").symlink_to("recipe.toml")
    os.mkfifo(tmp_path / "pipe")
    result = doctor("--html", tmp_path / name, logs["error"])
    assert (result.exit_code, result.stdout) == (2, "")
    assert re.search(f"{name}.* is not a", result.stderr)
    assert (tmp_path / name).is_fifo() or (tmp_path / name).read_text(encoding="utf-8") == own


@pytest.mark.parametrize("start", [FIRST_REPORT, FIRST_REPORT.replace("\n", "\r\n"), ""])
def test_a_report_of_any_version_or_an_empty_file_is_overwritten(logs, tmp_path, start):
    (tmp_path / "old").write_bytes(start.encode())
    for log in logs.values():
        assert doctor("--html", tmp_path / "old", log).exit_code == 0
        assert f"<title>{log.name} " in (tmp_path / "old").read_text(encoding="utf-8")


def test_a_run_rewrites_its_report_between_checkpoints_and_marks_its_end(project, monkeypatch):
    monkeypatch.setattr("grouptune.report.live.TIME_SHARE", math.inf)
    project.with_name("my_rewards.py").write_text(
        "import shutil\n"
        "def letters(completions, trainer_state, **_):\n"
        "    if step := trainer_state.global_step:\n"
        "        shutil.copy('run/report.html', f'{step}.html')\n"
        "    return [0] * len(completions)\n"
    )
    monkeypatch.chdir(project.parent)
    grouptune.train(project, "run.steps=3")
    pages = [Path(name).read_text(encoding="utf-8") for name in ("1.html", "2.html", "run/report.html")]
    assert [re.search("RL run, (.*?) steps", page)[1] for page in pages] == ["1 of 3", "2 of 3", "3"]
    assert ['id="training"' in page for page in pages] == [True, True, False]
    first = json.loads(Path("run/samples/eval-000000.jsonl").read_text().splitlines()[0])
    assert first["gold"] == {"label": "y"}


def test_rewrites_take_their_share_of_the_time_and_spare_a_file_that_is_no_report(tmp_path, monkeypatch):
    clock, writes, warnings = [0.0], [], []

    def read_slowly():
        writes.append(clock[0])
        clock[0] += 0.125
        return RunLog.from_state({"log_history": []}, "run")

    monkeypatch.setattr("grouptune.report.live.time", SimpleNamespace(monotonic=lambda: clock[0]))
    (tmp_path / "report.html").write_text("mine")
    report = LiveReport(tmp_path / "report.html", read_slowly, warnings.append)
    for second in range(30):
        clock[0] = second
        report.write_if_due()
    assert writes == [0, 1, 14, 27]
    assert (len(warnings), (tmp_path / "report.html").read_text()) == (1, "mine")


def test_the_terminal_says_what_its_figures_are_and_where_they_are_nan(tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    rows = [{"step": step, "loss": 10 - step / 10 if step <= 60 else None} for step in range(1, 81)]
    output = doctor(saved(tmp_path / "log.json", {"log_history": [*rows, {"step": 40, "eval_loss": 1.93}]})).stdout
    assert re.search(r"█.*▁!{10} +9.7 → NaN +mean of steps 1-5 → step 80; NaN in 20 of 80 rows, from step 61", output)
    assert re.search(r"loss, held out +▁ +1.93 +step 40", output)


def test_the_terminal_shows_the_verdict_the_curves_and_what_was_not_judged(tmp_path):
    state = {"log_history": [{"step": step, "loss": 10 / step} for step in range(1, 101)]}
    output = doctor(saved(tmp_path / "log.json", state)).stdout
    output = " ".join(output.split())
    assert output.index("No problems found") < output.index("█") < output.index("overfitting (no eval_loss)")


def test_a_sparkline_follows_its_curve():
    steps = np.arange(16)
    assert sparkline(Series("", steps, steps * 1e-9), 8) == "▁▂▃▄▅▆▇█"
    assert sparkline(Series("", steps, np.full(16, 0.1)), 3) == "▁▁▁"


def test_escapes_and_markup_in_names_and_paths_stay_text(tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    result = doctor(saved(tmp_path / "[bold]\x1b[1A.json", with_a_dead_reward(HOSTILE)), tmp_path / "\x1b[3Jabsent")
    live = describe_finding(diagnose(RunLog.from_state(with_a_dead_reward(HOSTILE), "run")).findings[0])
    for text in (result.stdout, live):
        assert r"[red]a[/b]\x1b[2J\x9b\ud800\u202e\u2066\u2028\nb has a mean of 0" in text
    assert r"[bold]\x1b[1A.json" in result.stdout
    assert r"\x1b[3Jabsent" in result.stderr
    assert not set("\x1b\x9b\u202e\u2066\u2028") & set(result.stdout + result.stderr + live)


def test_the_doctor_loads_no_heavy_library(logs, tmp_path):
    command = ["-X", "importtime", "-m", "grouptune", "doctor", logs["warning"], "--html", tmp_path / "r.html"]
    result = subprocess.run([sys.executable, *command], capture_output=True, text=True, check=True)
    loaded = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "numpy" in loaded
    assert not loaded & {"torch", "transformers", "grouptune.recipe.settings", "scipy.stats"}


@pytest.mark.parametrize(
    ("row", "boxes", "expected"),
    [
        ({"text": "Hi", "mood": "joy", "expected_tone": "warm"}, None, {"mood": "joy", "expected_tone": "warm"}),
        ({"text": "Hi", "answer": [1, "é"], "solution": math.nan, "target": None}, None, {"answer": '[1, "é"]'}),
        ({"label": "cat", "mood": "joy"}, (), {"mood": "joy"}),
    ],
)
def test_the_gold_answer_is_what_a_reward_compares_with_or_is_named_so(row, boxes, expected):
    prompt = Prompt(row, "rows.jsonl, line 1", "Hi", (1,), boxes=boxes)
    assert gold_answer(prompt, [built("label", [{"mood": "joy"}], column="mood")]) == expected
