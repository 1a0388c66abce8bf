import json
from collections import Counter

import pytest
from simulated import simulate
from typer.testing import CliRunner

import grouptune
from grouptune.commands import app
from grouptune.doctor.diagnose import diagnose
from grouptune.doctor.live import Watch
from grouptune.doctor.log import RunLog
from grouptune.report.curves import charts_of
from grouptune.report.wording import verdict

OF_THE_RUN = ("step", "loss", "grad_norm", "learning_rate", "kl", "weight_change", "sampling/")


def mixed(**cases):
    """The state of a run whose tasks have these cases. The metrics of the whole run are those of the first."""
    rows = {}
    for task, case in reversed(cases.items()):
        for row in simulate(case, 0, steps=200, every=1)["log_history"]:
            for key, value in row.items():
                own = key.removeprefix("eval_")
                name = key if key.startswith(OF_THE_RUN) else f"{key.removesuffix(own)}tasks/{task}/{own}"
                rows.setdefault(row["step"], {})[name] = value
    return {"log_history": [rows[step] for step in sorted(rows)], "global_step": 200, "max_steps": 200}


def problems(state):
    findings = diagnose(RunLog.from_state(state, "run", "recipe")).findings
    return [finding for finding in findings if finding.is_at_least("warning")]


@pytest.mark.parametrize("fault", ["constant_answer", "dead_reward", "no_signal", "truncation"])
def test_a_fault_of_one_task_is_found_and_named(fault):
    state = mixed(sums="healthy/rl", labels=fault)
    found = problems(state)
    assert {finding.task for finding in found} == {"labels"}
    assert (found[0].code, found[0].title[:13]) == (fault, "Task labels: ")
    assert set(found[0].metrics) <= {key for row in state["log_history"] for key in row if "/labels/" in key}


def test_a_task_with_one_prompt_a_step_is_judged_by_its_held_out_answers():
    state = mixed(sums="healthy/rl", labels="no_signal")
    for row in state["log_history"]:
        row.pop("tasks/labels/frac_commonest_answer", None)
    for last, is_found in ((0.4, False), (1.0, True)):
        evaluations = [
            {"step": step, "eval_tasks/labels/frac_commonest_answer": share} for step, share in ((0, 0.3), (200, last))
        ]
        found = problems({**state, "log_history": state["log_history"] + evaluations})
        codes = {each.code for finding in found if finding.task == "labels" for each in (finding, *finding.effects)}
        assert ("constant_answer" in codes) == is_found


def test_advice_names_the_tasks_own_key():
    assert "tasks.labels.sampling.max_tokens" in problems(mixed(sums="healthy/rl", labels="truncation"))[0].advice


def test_a_fault_of_the_whole_run_is_told_once():
    found = problems(mixed(sums="sampler_mismatch", labels="healthy/rl"))
    assert [(finding.task, finding.code) for finding in found if finding.code == "sampler_mismatch"] == [
        ("", "sampler_mismatch")
    ]


def test_the_same_fault_in_two_tasks_is_told_for_each_while_training():
    found = Watch("recipe").new_findings(mixed(sums="constant_answer", labels="constant_answer"))
    assert {finding.task for finding in found if finding.code == "constant_answer"} == {"sums", "labels"}


def test_healthy_tasks_pass_and_each_has_its_charts():
    log = RunLog.from_state(mixed(sums="healthy/rl", labels="healthy/rl"), "run", "recipe")
    assert verdict(diagnose(log))[1] == "healthy"
    titles = [chart.title for chart in charts_of(log)]
    assert {"sums: Reward", "labels: Reward", "labels: Answer length", "Gradient norm"} <= set(titles)
    assert "sums: Gradient norm" not in titles


def low_token(completion_ids, **_):
    return [-ids[0] / 100 for ids in completion_ids]


def rare_tokens(completion_ids, **_):
    counts = Counter(token for ids in completion_ids for token in ids)
    return [sum(1 / counts[token] for token in ids) for ids in completion_ids]


@pytest.mark.slow
def test_a_run_of_which_one_half_collapses(tmp_path, model_folder):
    def task(name, reward, tokens):
        rows = [{"prompt": f"{number} {name * 9}"} for number in range(60)]
        data = {"train": rows, "hold_out": 8}
        return {"name": name, "data": data, "rewards": [{"use": reward}], "sampling": {"max_tokens": tokens}}

    recipe = {
        "output_dir": tmp_path / "run",
        "model": {"name": model_folder, "dtype": "float32"},
        "tasks": [task("varied", rare_tokens, 6), task("stuck", low_token, 1)],
        "optimizer": {"learning_rate": 5e-3},
        "run": {"steps": 50, "prompts_per_step": 6},
    }
    grouptune.train(recipe)
    [line] = CliRunner().invoke(app, ["doctor", str(tmp_path / "run"), "--json"]).stdout.splitlines()
    collapsed = [found["task"] for found in json.loads(line)["findings"] if found["code"] == "constant_answer"]
    assert collapsed == ["stuck"]
    page = (tmp_path / "run" / "report.html").read_text(encoding="utf-8")
    assert all(text in page for text in ("Task stuck: ", "varied: Reward", ": task varied</h2>", ": task stuck</h2>"))
