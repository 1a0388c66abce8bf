import base64
import io
import json
import socket
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import tiny_vision
from tiny_agents import Stage, recipe, script

import grouptune
from grouptune.core.errors import InputError, TrainingError
from grouptune.engine.sampling.runner import ModelRunner
from grouptune.rollouts.environments import openenv_client
from grouptune.rollouts.environments.settings import EnvironmentSettings

GAME = """
import time

class Game:
    def __init__(self, word):
        self.word = word

    def reset(self, seed, row):
        self.turns = 0
        return f"{self.word} {seed} {row.get('topic')}"

    def step(self, text):
        self.turns += 1  # raises in an environment that was never reset
        time.sleep(2 if text == "wait" else 0)
        return f"turn {self.turns}", {"size": len(text), "turn": 1}, self.turns == 3
"""


class Server:
    def __init__(self, folder, sessions, game=GAME):
        (folder / "game.py").write_text(game)
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self.address = f"http://127.0.0.1:{self.port}"
        self._arguments = [f"{folder}/game.py:Game", "word=chore", f"--port={self.port}", f"--sessions={sessions}"]

    def start(self):
        self._process = subprocess.Popen([sys.executable, "-m", "grouptune", "serve", *self._arguments])
        while self._process.poll() is None:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self.port)) == 0:
                    return
            time.sleep(0.05)
        raise AssertionError("the server did not start")

    def stop(self):
        self._process.kill()
        self._process.wait()

    def environment(self, **changes):
        return {"use": self.address, "action_field": "text", "observation": "{text}", **changes}


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("server"), sessions=1)
    server.start()
    yield server
    server.stop()


def test_episodes_queue_for_a_server_with_one_connection(tmp_path, model_folder, narrow, monkeypatch):
    script(monkeypatch, "ab")
    stage = Stage(recipe(tmp_path, model_folder, narrow.environment(), data={"train": [{"topic": "tea"}]}))
    batch = stage.collect()
    assert len(batch.episodes) == 4
    assert batch.metrics.items() >= {"stops/done": 1, "reward": 9, "rewards/size/mean": 6}.items()
    assert " tea<|im_end|>" in stage.show(batch.episodes[0])


def test_json_actions_and_rejected_ones(tmp_path, model_folder, narrow, monkeypatch):
    script(monkeypatch, "{oops", '{"txt": 1}', '{"text": "a"}')
    source = recipe(tmp_path, model_folder, {"use": narrow.address})
    answer = Stage(source, "sampling.max_tokens=20", "run.prompts_per_step=1").collect().samples[0].answers[0]
    replies = [message["content"] for message in answer.messages[1::2]]
    assert replies[:3] == [
        "The action must be one JSON object.",
        "The action was rejected as invalid.",
        '{"text": "turn 1"}',
    ]
    assert (answer.stop, answer.reward) == ("done", 6)


def test_the_class_gets_the_arguments_of_serve(tmp_path, model_folder, narrow):
    stage = Stage(recipe(tmp_path, model_folder, narrow.environment()), "run.prompts_per_step=1")
    assert "\nchore " in stage.show(stage.collect().episodes[0])


def test_a_wrong_observation_field_is_named(tmp_path, model_folder, narrow):
    with pytest.raises(InputError, match="Did you mean 'text'"):
        Stage(recipe(tmp_path, model_folder, narrow.environment(observation="{txt}"))).collect()


def test_a_wrong_action_field_is_named(tmp_path, model_folder, narrow, caplog):
    Stage(recipe(tmp_path, model_folder, narrow.environment(action_field="txt", max_turns=1))).collect()
    assert caplog.text.count("environment.action_field, 'txt'") == 1


@pytest.mark.slow
def test_training_survives_a_restart_and_stops_at_a_long_outage(tmp_path, model_folder, monkeypatch):
    server, compute, steps = Server(tmp_path, sessions=16), ModelRunner.compute, []
    server.start()
    restart = threading.Thread(target=server.start)

    def count(completions, trainer_state, **_):
        steps.append(trainer_state.global_step + 1)
        if steps[-1] == 5:
            server.stop()
        return [0] * len(completions)

    def restarting(*arguments):
        if steps == [1] and restart.ident is None:  # in the middle of step 2, with episodes open
            server.stop()
            restart.start()
            restart.join()  # so a client that reconnected by itself would get through
        compute(*arguments)

    monkeypatch.setattr(ModelRunner, "compute", restarting)
    source = recipe(tmp_path, model_folder, server.environment(max_outage=20), rewards=[{"use": count}])
    try:
        history = grouptune.train(source, "run.steps=4").log_history
        with pytest.raises(
            TrainingError, match=r"did not recover in \d s. Unavailable: Failed to connect.*\nStep 5 is saved"
        ):
            grouptune.train(source, "run.steps=9", "environment.max_outage=1")
    finally:
        server.stop()
    assert [row["environment/errors"] > 0 for row in history[:4]] == [False, True, False, False]
    lost = (tmp_path / "run" / "samples" / "train-000002.jsonl").read_text()
    assert "ConnectionClosed" in lost
    assert "turns" not in lost  # no step reached a new environment
    assert json.loads((tmp_path / "run" / "checkpoint-5" / "trainer_state.json").read_text())["global_step"] == 5


def test_a_time_out_ends_the_episode(tmp_path, model_folder, narrow, monkeypatch):
    script(monkeypatch, "wait")
    source = recipe(tmp_path, model_folder, narrow.environment(timeout=0.5))
    with pytest.raises(TrainingError, match=r"no reply within 0\.5 s"):
        Stage(source, "run.prompts_per_step=1", "sampling.group_size=2").collect()


PAINTER = """
import PIL.Image

class Game:
    def __init__(self, word):
        self.word = word

    def reset(self, seed, row):
        return [PIL.Image.new("RGB", (16, 16), "red"), self.word]

    def step(self, text):
        return PIL.Image.new("RGB", (24, 16), "blue"), 1, False
"""


@pytest.mark.slow
def test_a_served_environments_pictures_reach_the_model(tmp_path):
    server = Server(tmp_path, sessions=8, game=PAINTER)
    server.start()
    try:
        source = recipe(tmp_path, tiny_vision.save_model(tmp_path / "model"), server.environment(max_turns=2))
        episode = Stage(source).collect().episodes[0]
    finally:
        server.stop()
    assert [image.load().getcolors() for image in episode.images] == [[(256, (255, 0, 0))], [(384, (0, 0, 255))]]


@pytest.mark.parametrize("form", ["base64", "data URL", "pixels", "list of base64", "list of pixels", "empty"])
def test_image_fields_are_shown_as_pictures_and_not_as_text(form):
    picture = tiny_vision.photo(0)
    picture.save(file := io.BytesIO(), "PNG")
    encoded, pixels = base64.b64encode(file.getvalue()).decode(), np.asarray(picture).tolist()
    value, expected = {
        "base64": (encoded, [file.getvalue()]),
        "data URL": (f"data:image/png;base64,{encoded}", [file.getvalue()]),
        "pixels": (pixels, [picture]),
        "list of base64": ([encoded] * 2, [file.getvalue()] * 2),
        "list of pixels": ([pixels] * 2, [picture] * 2),
        "empty": (None, []),
    }[form]
    settings = EnvironmentSettings(use="http://127.0.0.1:1", image_fields=["screen"])  # nothing connects
    client, text = openenv_client.OpenEnv(openenv_client.Server(settings, print), None), '{"goal": "a"}'
    parts = [*({"type": "image", "image": each} for each in expected), {"type": "text", "text": text}]
    assert client._content({"screen": value, "goal": "a"}) == (parts if expected else text)
    with pytest.raises(InputError, match="image_fields names 'screen', which the server does not send"):
        client._content({"screens": value})
