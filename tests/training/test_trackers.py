"""A recipe's `run.report_to`."""

import json
import os
import struct
import sys
import time
from unittest.mock import MagicMock

import pytest
from command_line import log_of, refusal, run
from tensorboardX.proto.event_pb2 import Event
from transformers import TrainerCallback
from transformers.integrations import INTEGRATION_TO_CALLBACK


def events_in(folder):
    for data in (path.read_bytes() for path in folder.rglob("events.*")):
        while data:  # a record is its length, a checksum, the event and another checksum
            [size] = struct.unpack_from("<Q", data)
            event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
            yield from ((value.tag, event.step, value) for value in event.summary.value)


def test_tensorboard_gets_the_log_and_the_answers_of_a_run_that_is_extended(project):
    run("train", project, "run.report_to=tensorboard", "run.print_samples=1")
    time.sleep(1)  # tensorboardX names its file by the second, and a tiny run can take less
    run("train", folder := project.with_name("run"), "run.steps=3")
    events = list(events_in(folder / "tensorboard"))
    for tag, name in (("train/entropy", "entropy"), ("eval/entropy", "eval_entropy")):
        sent = {step: value.simple_value for own, step, value in events if own == tag}
        assert sent == pytest.approx({row["step"]: row[name] for row in log_of(folder) if name in row})
        assert len(sent) == 3
    assert sorted(step for tag, step, _ in events if tag == "completions/text_summary") == [1, 2, 3]


class Recorder(TrainerCallback):
    fails_at = None

    def on_train_begin(self, args, state, control, **_):
        self.seen.append((args.project, args.run_name, json.loads(args.to_json_string())))
        self.on_log(args, state, control, logs={})

    def on_log(self, args, state, control, logs, **_):
        if state.global_step == self.fails_at:
            raise ConnectionError("the server is down")

    def on_train_end(self, args, state, control, **_):
        self.seen.append(state.global_step)


@pytest.fixture
def tracker(monkeypatch):
    monkeypatch.setitem(INTEGRATION_TO_CALLBACK, "recorder", kind := type("Recorder", (Recorder,), {"seen": []}))
    return kind


@pytest.mark.slow
def test_each_run_of_a_sweep_is_a_run_of_the_tracker_with_its_keys_and_no_secret(project, tracker, monkeypatch):
    monkeypatch.setenv("MY_KEY", secret := "a-long-secret-value")
    options = "run.report_to=recorder", "run.project=mine", f"data.prompt={{text}} {secret}", "run.steps=1"
    run("sweep", project.with_stem("sft"), "seed=1,2", *options)
    assert [(*begun[:2], begun[2]["seed"]) for begun in tracker.seen[::2]] == [("mine", f"seed={n}", n) for n in (1, 2)]
    assert tracker.seen[1::2] == [1, 1]
    assert tracker.seen[0][2]["data.prompt"] == "{text} ***"


@pytest.mark.slow
def test_a_tracker_that_fails_stops_a_run_only_at_its_start(project, tracker):
    arguments, tracker.fails_at = ("train", project.with_stem("sft"), "run.report_to=recorder"), 0
    assert "run.report_to: Recorder: the server is down" in refusal(*arguments)
    tracker.fails_at = 1
    assert run(*arguments).stderr.count("The run goes on without this tracker") == 1
    assert log_of(project.with_name("sft"))[-1]["step"] == 2


@pytest.mark.parametrize(("name", "message"), [("wanb", "Did you mean 'wandb'?"), ("dvclive", "pip install dvclive")])
def test_a_tracker_that_is_unknown_or_not_installed_is_refused(project, name, message):
    assert message in refusal("train", project, f"run.report_to={name}")
    assert not project.with_name("run").exists()


def install_client(monkeypatch, module, is_available):
    """Put a mock in the place of a tracker's client, under transformers' real callback."""
    monkeypatch.setattr(f"transformers.integrations.integration_utils.{is_available}", lambda: True)
    monkeypatch.setitem(sys.modules, module, client := MagicMock(__version__="99.0"))
    return client


@pytest.mark.parametrize(
    ("overrides", "variable", "expected"),
    [(["run.project=mine"], "other", "mine"), ([], "other", "other"), ([], None, "grouptune")],
)
def test_wandb_gets_the_project_and_its_run_is_ended(project, monkeypatch, overrides, variable, expected):
    wandb = install_client(monkeypatch, "wandb", "is_wandb_available")
    monkeypatch.setitem(sys.modules, "wandb.sdk.lib.config_util", MagicMock(ConfigError=KeyError))
    wandb.run, wandb.init.side_effect = None, lambda **_: setattr(wandb, "run", MagicMock())
    monkeypatch.setenv("WANDB_PROJECT", variable) if variable else monkeypatch.delenv("WANDB_PROJECT", raising=False)
    run("train", project.with_stem("sft"), "run.report_to=wandb", "run.steps=1", *overrides)
    wandb.init.assert_called_once_with(project=expected, name="sft")
    wandb.finish.assert_called_once_with()
    assert os.environ.get("WANDB_PROJECT") == variable


@pytest.mark.parametrize(("overrides", "experiments"), [(["run.project=mine"], [("mine",)]), ([], [])])
def test_mlflow_gets_only_a_project_that_the_recipe_names(project, monkeypatch, overrides, experiments):
    mlflow = install_client(monkeypatch, "mlflow", "is_mlflow_available")
    mlflow.active_run.side_effect = lambda: MagicMock() if mlflow.start_run.called else None
    mlflow.utils.validation.MAX_PARAM_VAL_LENGTH = mlflow.utils.validation.MAX_PARAMS_TAGS_PER_BATCH = 100
    run("train", project.with_stem("sft"), "run.report_to=mlflow", "run.steps=1", *overrides)
    assert [call.args for call in mlflow.set_experiment.call_args_list] == experiments
    assert mlflow.start_run.call_args.kwargs["run_name"] == "sft"


def test_the_other_trackers_get_the_project_and_publish_nothing(project, monkeypatch):
    clearml = install_client(monkeypatch, "clearml", "is_clearml_available")
    swanlab = install_client(monkeypatch, "swanlab", "is_swanlab_available")
    trackio = install_client(monkeypatch, "trackio", "is_trackio_available")
    clearml.Task.current_task.return_value = None
    swanlab.get_run.side_effect = lambda: MagicMock() if swanlab.init.called else None
    trackers = 'run.report_to=["clearml", "swanlab", "trackio"]'
    run("train", project.with_stem("sft"), trackers, "run.steps=1", "run.project=mine")
    assert clearml.Task.init.call_args.kwargs.items() >= {"project_name": "mine", "task_name": "sft"}.items()
    assert (swanlab.init.call_args.kwargs["project"], swanlab.finish.call_count) == ("mine", 1)
    assert trackio.init.call_args.kwargs.items() >= {"project": "mine", "private": True}.items()
    assert (trackio.finish.call_count, trackio.freeze.call_count) == (1, 0)
