import json
import subprocess
import sys

import numpy as np
import pytest
from simulated import simulate
from typer.testing import CliRunner

from grouptune.cli import app
from grouptune.doctor.diagnose import diagnose
from grouptune.report.summary import sparkline
from grouptune.report.wording import describe_finding
from grouptune.runlog.reading import RunLog
from grouptune.runlog.series import Series

HOSTILE = "[red]a[/b]\x1b[2J\x9b\ud800\nb"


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
    assert list(broken["findings"][0]) == ["code", "severity", "steps", "evidence", "advice"]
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


def test_the_terminal_shows_the_verdict_the_curves_and_what_was_not_judged(tmp_path):
    state = {"log_history": [{"step": step, "loss": 10 / step} for step in range(1, 101)]}
    output = doctor(saved(tmp_path / "log.json", state)).stdout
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
        assert r"[red]a[/b]\x1b[2J\x9b\ud800\nb is 0" in text
    assert r"[bold]\x1b[1A.json" in result.stdout
    assert r"\x1b[3Jabsent" in result.stderr
    assert not {"\x1b", "\x9b"} & set(result.stdout + result.stderr + live)


def test_the_doctor_loads_no_heavy_library(logs, tmp_path):
    command = ["-X", "importtime", "-m", "grouptune", "doctor", logs["warning"], "--html", tmp_path / "r.html"]
    result = subprocess.run([sys.executable, *command], capture_output=True, text=True, check=True)
    loaded = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "numpy" in loaded
    assert not loaded & {"torch", "transformers", "grouptune.recipe.settings", "scipy.stats"}
