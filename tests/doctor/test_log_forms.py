"""Each form of log gives the numbers, the steps and the findings of the trainer_state.json that it stands for."""

import json
import math
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import log_forms as forms
import numpy as np
import pytest
from command_line import json_lines, refusal, run

from grouptune.core.errors import InputError
from grouptune.doctor.diagnose import diagnose
from grouptune.doctor.log import RunLog
from grouptune.doctor.readers import read_log, read_logs

TRL_RUN = """
import sys, tiny, trl
from datasets import Dataset

rows = Dataset.from_dict({"prompt": [f"what is {n} and {n}" for n in range(46)]})
def format_reward(completions, **_): return [0.0] * len(completions)
def length(completions, **_): return [len(text) / 10 for text in completions]
config = trl.GRPOConfig(
    sys.argv[1], max_steps=60, logging_steps=2, eval_strategy="steps", eval_steps=25, save_steps=60, beta=0.04,
    per_device_train_batch_size=4, per_device_eval_batch_size=4, num_generations=2, max_completion_length=3,
    learning_rate=1e-3, report_to="tensorboard", use_cpu=True, bf16=False, gradient_checkpointing=False,
)
model = tiny.save_model(sys.argv[1] + "-model")
trainer = trl.GRPOTrainer(str(model), [format_reward, length], config, rows, rows.select(range(6)))
trainer.train()
trainer.save_state()
"""


def sft_rows(every=10, last=400, per_epoch=183, eval_every=75):
    """A run that diverges half-way, and whose gradient norm is NaN once."""
    rows = []
    for step in range(1, last + 1):
        loss, epoch = 2 / (1 + step / 40) + 0.01 * math.sin(step) + 6 * (step > last / 2), step / per_epoch
        if step % every == 0:
            norm = math.nan if step == 3 * every else 1 + math.cos(step) / 9
            rows.append({"loss": loss, "grad_norm": norm, "learning_rate": 1e-5, "epoch": epoch, "step": step})
        if step % eval_every == 0:
            rows.append({"eval_loss": loss + 0.1, "eval_runtime": 2.5, "epoch": epoch, "step": step})
    return rows


def findings(log):
    return [(found.code, found.severity, found.steps) for found in diagnose(log).findings]


def assert_same(log, rows, names=("loss", "grad_norm", "eval_loss", "learning_rate")):
    kept = [{name: value for name, value in row.items() if name in (*names, "step")} for row in rows]
    expected = RunLog.from_state({"log_history": kept}, "state")
    for name in names:
        own, theirs = log.as_logged(name), expected.as_logged(name)
        assert own.steps.tolist() == theirs.steps.tolist(), name
        np.testing.assert_allclose(own.values, theirs.values, rtol=1e-3)
    assert findings(log) == findings(expected) != []


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        (file := tmp_path / "log").write_text(text, **{"encoding": "utf-8", "newline": ""} | options)
        return read_log(file)

    return read


@pytest.mark.slow
def test_a_real_trl_run_gives_the_same_findings_from_its_console_its_events_and_its_state(tmp_path):
    environment = {
        name: value for name, value in os.environ.items() if name not in ("PYTHONUNBUFFERED", "TQDM_DISABLE")
    }
    with (tmp_path / "console.log").open("wb") as output:
        command = [sys.executable, "-c", f"import sys; sys.path.append({str(Path(forms.__file__).parent)!r}){TRL_RUN}"]
        subprocess.run([*command, tmp_path / "run"], stdout=output, stderr=output, env=environment, check=True)
    state = read_log(tmp_path / "run" / "trainer_state.json")
    assert "dead_reward" in [code for code, *_ in findings(state)]
    for log in (read_log(tmp_path / "console.log"), read_log(tmp_path / "run" / "runs")):
        assert (findings(log), log.kind, log.steps) == (findings(state), "rl", 60)
        for name in state.metrics.keys() - {"total_flos"}:
            assert log.metrics[name].steps.tolist() == state.metrics[name].steps.tolist(), name
            np.testing.assert_allclose(log.metrics[name].values, state.metrics[name].values, rtol=1e-3, atol=1e-30)


@pytest.mark.parametrize("version", [4, 5])
@pytest.mark.parametrize("capture", ["terminal", "buffered", "pasted", "wandb"])
@pytest.mark.parametrize(("every", "eval_every"), [(1, 50), (10, 50), (25, 10)])
def test_a_console_gives_each_row_its_step(read, capture, version, every, eval_every):
    rows = sft_rows(every, per_epoch=183 if version == 5 or capture != "wandb" else 50, eval_every=eval_every)
    log = read(forms.console(rows, 900, capture, version))
    assert_same(log, rows)
    assert log.planned_steps == 900


def test_a_console_without_bars_takes_its_steps_from_the_closing_summary(read, caplog):
    rows = sft_rows()
    summary = {"train_runtime": 32_222.0, "train_steps_per_second": 0.012, "epoch": 400 / 183, "step": 400}
    assert_same(read(forms.console([*rows, summary], 400, "stdout")), rows)
    with caplog.at_level("INFO"):
        assert read(forms.console(rows, 400, "stdout"))["loss"].steps.tolist() == list(range(1, 41))
    assert "each row counts as one step" in caplog.text


@pytest.mark.parametrize("every", [1, 5, 10, 25])
@pytest.mark.parametrize("rate", [lambda done: 2e-5 * min(1, done / 120), lambda done: 5e-5 * (1 - done / 438)])
def test_a_console_without_bars_or_summary_takes_its_steps_from_the_schedule(read, every, rate):
    rows = [row | {"learning_rate": rate(row["step"] - 1)} if "loss" in row else row for row in sft_rows(every)]
    assert_same(read(forms.console(rows, 438, "stdout")), rows)


def test_rows_that_a_killed_run_never_flushed_do_not_stretch_the_steps(read):
    rows = sft_rows()
    text = forms.console(rows[:44], 400, "buffered")
    assert_same(read(text[: text.rindex("]") + 1]), rows[:36])


@pytest.mark.parametrize("capture", ["terminal", "wandb"])
@pytest.mark.parametrize("case", ["first step", "cut", "restart"])
def test_a_console_need_not_start_at_the_first_interval_or_only_go_forward(read, capture, case):
    rows = sft_rows(eval_every=100)
    rows = {"first step": [rows[0] | {"step": 1, "epoch": 1 / 183}, *rows], "cut": rows[11:], "restart": rows[:33]}[
        case
    ]
    abandoned = [row | {"loss": 50.0} for row in sft_rows(eval_every=999)[20:]] if case == "restart" else []
    assert_same(read(forms.console(rows[:22] + abandoned + rows[22:], 400, capture)), rows)


@pytest.mark.parametrize(
    "change",
    [
        lambda line: f"[default0]:{line}\n[default1]:{line.replace('1', '2')}",
        lambda line: f"0: {line}\n1: {line}\n2: {line}" if "{" in line else line,
        lambda line: "\n".join(line[start : start + 37] for start in range(0, len(line), 37)) if "{" in line else line,
        lambda line: f"2026-01-02 10:00:01 | INFO | \x1b[32m{line}\x1b[0m\n{{'reward': 1.0}} {{'learning_rate': 3}}",
        lambda line: line.replace("'grad_norm': ", "'grad_norm': tensor(").replace(", 'le", ", device='cuda:0'), 'le"),
    ],
    ids=["ranks", "machines", "wrapped", "other dicts", "tensors"],
)
def test_a_console_is_read_through_its_noise(read, change):
    rows = sft_rows(per_epoch=50)
    assert_same(read("\n".join(map(change, forms.console(rows, 400, "wandb", 4).splitlines()))), rows)


def test_rows_that_only_look_alike_are_all_kept(read):
    rows = [{"loss": 0.6931, "grad_norm": 0.0, "epoch": step / 1000, "step": step} for step in range(1, 61)]
    assert len(read(forms.console(rows, 60, "wandb", 4))["loss"]) == 60


def test_two_runs_on_one_console_are_two_logs(tmp_path):
    first, second = sft_rows(), sft_rows(5, 200)
    summary = {"train_runtime": 400.0, "train_steps_per_second": 1.0, "epoch": 400 / 183, "step": 400}
    (file := tmp_path / "log").write_bytes(
        (forms.console([*first, summary], 400) + forms.console(second, 200)).encode()
    )
    for log, rows in zip(read_logs(file), (first, second), strict=True):
        assert_same(log, rows)


def test_standard_input_and_powershells_encoding_are_read(read):
    text = forms.console(rows := sft_rows(), 400)
    assert_same(log := read(text, encoding="utf-16"), rows)
    (result,) = json_lines(run("doctor", "-", "--json", input=text.encode()).stdout)
    assert result["path"] == "standard input"
    assert [found["code"] for found in result["findings"]] == [code for code, *_ in findings(log)]


@pytest.mark.parametrize(("form", "name"), [(forms.llamafactory, "trainer_log.jsonl"), (forms.swift, "logging.jsonl")])
def test_json_lines_forget_the_steps_that_a_restart_went_back_over(tmp_path, form, name):
    rows = sft_rows(last=300)
    abandoned = [row | {"loss": 50.0} for row in sft_rows()[15:]]
    (tmp_path / name).write_text(form(rows[:15] + abandoned + rows[15:], 600) + '{"loss": 1, "current_st')
    assert_same(
        log := read_log(tmp_path), rows, ["loss", "eval_loss", "learning_rate"] + ["grad_norm"] * (name[0] == "l")
    )
    assert (log.steps, log.planned_steps) == (300, 600)


def test_the_history_in_the_last_line_of_ms_swift_is_not_taken_for_a_damaged_state(read):
    assert read('{"loss": 1, "global_step/max_steps": "3/9"}\n{"log_history": []}').steps == 3


def test_llamafactorys_accuracy_marks_a_preference_run(read):
    rows = [{"loss": 0.6931, "rewards/accuracies": 0.5, "step": step} for step in range(1, 99)]
    assert_same(log := read(forms.llamafactory(rows, 99)), rows, ["loss", "rewards/accuracies"])
    assert log.kind == "preference"


@pytest.mark.parametrize(
    "wrap",
    [
        lambda line: line,
        lambda line: "\n".join(line[start : start + 61] for start in range(0, len(line), 61)),
        lambda line: line.replace(" - actor/kl", " \\\n  - actor/kl"),
    ],
)
def test_verls_console_is_read_in_trls_names(read, wrap):
    rows = [{"eval_reward": 0.25, "step": 0}] + [
        {"reward": 0.3, "entropy": 2 / step, "kl": 3.0, "loss": -0.5, "learning_rate": 1e-6, "step": step}
        for step in range(1, 80)
    ]
    text = forms.verl(rows).replace("\x1b[36m", "").replace("\x1b[0m", "")
    assert_same(log := read("\n".join(map(wrap, text.splitlines()))), rows, {*rows[0], *rows[1]} - {"step"})
    assert (log.kind, log.planned_steps, log["timing_s/step"].mean) == ("rl", 900, 8)


def test_a_restart_that_first_evaluates_its_checkpoint_still_forgets_the_later_steps(read):
    rows = [{"reward": 0.3, "step": step} for step in range(1, 61)]
    rows.insert(50, {"eval_reward": 0.25, "step": 50})
    abandoned = [{"reward": step % 2, "step": step} for step in range(51, 99)]
    assert_same(read(forms.verl(rows[:50] + abandoned + rows[50:])), rows, ["reward", "eval_reward"])


def test_the_console_of_verls_sft_trainer_is_read(read):
    names = {"loss": "train/loss", "grad_norm": "train/grad_norm", "eval_loss": "val/loss"}
    lines = (
        " - ".join([f"step:{row['step']}", *(f"{names[name]}:{row[name]}" for name in names if name in row)])
        for row in sft_rows()
    )
    assert_same(read("\n".join(lines)), sft_rows(), names)


def test_a_rate_that_verl_rounded_to_zero_is_not_a_frozen_run(read):
    rows = [{"reward": step / 99, "learning_rate": 1e-6, "step": step} for step in range(1, 80)]
    log = read(forms.verl(rows, "{:.3f}").replace("timing_s/step:8", "critic/advantages/max:0.000"))
    assert (len(log["reward"]), len(log["learning_rate"]), log.ties.mean) == (79, 0, 1)


def test_a_wandb_export_gives_a_log_for_each_run(tmp_path):
    runs = {"lr - high": sft_rows(), "b": sft_rows(5, 200)}
    (file := tmp_path / "export.csv").write_text(forms.wandb_csv(runs))
    for log, (name, rows) in zip(sorted(read_logs(file), key=lambda log: -log.steps), runs.items(), strict=True):
        assert log.path == f"{file}/{name}"
        assert_same(log, rows)
    assert len(json_lines(run("doctor", file, "--json", "--html", tmp_path / "report.html").stdout)) == 2


def test_runs_that_share_a_name_in_wandb_stay_apart(tmp_path):
    runs = {"first": sft_rows(eval_every=999), "second": sft_rows(5, 200, eval_every=999)}
    (file := tmp_path / "export.csv").write_text(forms.wandb_csv(runs).replace("second", "first"))
    assert sorted((log.steps, len(log["loss"])) for log in read_logs(file)) == [(200, 40), (400, 40)]


def test_a_folder_of_wandb_exports_joins_the_charts_of_a_run(tmp_path):
    for name in (names := ("loss", "eval_loss")):
        rows = [{name: row[name], "step": row["step"]} for row in sft_rows() if name in row]
        (tmp_path / f"wandb_export_{name}.csv").write_text(forms.wandb_csv({"a": rows}, "Step"))
    assert_same(read_log(tmp_path), sft_rows(), names)


@pytest.mark.parametrize(
    "text",
    [
        '"Step","a - train/loss"\n"0","2.5"\n"1","1.5"\n',
        "sep=;\nStep;a - train/loss\n1;2,5\n;\n2;1,5\n",
        ",_step,train/loss,train/global_step,table\n0,0,2.5,1,text\n1,7,1.5,2,\n",
        '"Relative Time (Process)","a - train/loss"\n"9.5","2.5"\n"19.1","1.5"\n',
    ],
)
def test_other_tables_from_wandb_are_read(read, text):
    assert (read(text)["loss"].steps.tolist(), read(text)["loss"].values.tolist()) == ([1, 2], [2.5, 1.5])


def test_a_number_that_a_spreadsheet_has_changed_is_refused(read):
    with pytest.raises(InputError, match="has '1,5' as loss at line 3"):
        read('Step,a - train/loss\n1,2\n2,"1,5"\n')


def test_event_files_are_read_alone_or_by_folder(tmp_path):
    rows, other = sft_rows(), sft_rows(5, 200)
    abandoned = [row | {"loss": 50.0} for row in rows[22:30]]
    forms.write_events(tmp_path / "a/runs/Jan31_23-00-00_host", rows[:22] + abandoned, 1)
    forms.write_events(tmp_path / "a/runs/Feb01_01-00-00_host", rows[22:], 2)
    file = forms.write_events(tmp_path / "b", [*other, {"loss": 1.0, "step": 999}], 3)
    file.write_bytes(file.read_bytes()[:-3])
    for log, expected in zip([*read_logs(tmp_path), read_log(file)], [rows, other, other], strict=True):
        assert_same(log, expected)


def test_a_new_run_that_logs_less_often_does_not_resume_the_one_before_it(tmp_path):
    runs = sft_rows(5, 200), sft_rows()
    for day, rows in enumerate(runs, 1):
        forms.write_events(tmp_path / f"runs/Jan0{day}_09-00-00_host", rows, day)
    for log, rows in zip(read_logs(tmp_path), runs, strict=True):
        assert_same(log, rows)


def test_events_are_read_without_torch_and_a_missing_package_is_named(tmp_path, monkeypatch):
    file = forms.write_events(tmp_path, sft_rows(last=20))
    script = f"""
        import sys
        from grouptune.doctor.readers import read_log
        assert read_log({str(file)!r}).steps == 20 and not {{"torch", "tensorflow"}} & sys.modules.keys()
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], check=True)
    monkeypatch.setitem(sys.modules, "tensorboard.compat.proto.event_pb2", None)
    assert "pip install 'grouptune[tensorboard]'" in refusal("doctor", file)


@pytest.mark.parametrize(
    "text", ["[INFO] {'loss': None, 'learning_rate': 1}", "a,b\n1,2\n", '{"prompt": "a"}\n{"prompt": "b"}']
)
def test_a_file_in_no_form_gets_the_list_of_forms(tmp_path, text):
    (file := tmp_path / "log").write_text(text)
    message = refusal("doctor", file)
    assert all(form in message for form in ("trainer_state", "output.log", "verl", "LlamaF", "swift", "CSV", "TensorB"))


@pytest.mark.slow
def test_the_real_logs_keep_their_findings_in_each_form(real_data, tmp_path, read):
    for file in (real_data.parent / "logs").glob("*/*.json"):
        history = json.loads(file.read_text())["log_history"]
        rows = [
            {name: value for name, value in row.items() if isinstance(value, int | float | None)} for row in history
        ]
        expected = findings(RunLog.from_state({"log_history": rows}, "state"))
        if not rows or not all("step" in row for row in rows):
            continue
        total = max(row["step"] for row in rows)
        logs = {"events": read_log(forms.write_events(tmp_path, rows)), "swift": read(forms.swift(rows, total))}
        logs |= {"csv": read(forms.wandb_csv({"run": rows})), "console": read(forms.console(rows, total, "buffered"))}
        assert {form: findings(log) for form, log in logs.items()} == dict.fromkeys(logs, expected), file.name
