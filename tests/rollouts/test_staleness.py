import copy
import json
import random
import signal
import threading
import time
from collections import Counter
from functools import partial
from itertools import chain

import pytest
import tiny
import torch
from tiny_agents import Echo, ask, assert_same_gradients, recipe, user

import grouptune
from grouptune.core.errors import InputError
from grouptune.engine.engine import TokenEngine
from grouptune.engine.sampling.completions import Request, StopRules
from grouptune.rollouts.environments.protocol import Unavailable
from grouptune.rollouts.playing import Playing
from grouptune.rollouts.schedule import Schedule
from grouptune.usercode.threads import Caller, TimeLimit


class Steps:
    """Counts a run's optimizer steps, so that an environment can wait for one, and never for a time."""

    def __init__(self, monkeypatch, on_step=lambda engine: None):
        self.taken, self._changed, step = 0, threading.Condition(), TokenEngine.step

        def counted(engine, *arguments):
            on_step(engine)
            metrics = step(engine, *arguments)
            with self._changed:
                self.taken = engine.weights_version
                self._changed.notify_all()
            return metrics

        monkeypatch.setattr(TokenEngine, "step", counted)

    def wait_for(self, count, seconds=30):
        with self._changed:
            return self._changed.wait_for(lambda: self.taken >= count, seconds)


def held_up(steps, until, seconds=30):
    """An environment whose first reply to a row in `until` comes once that many steps are taken."""

    class HeldUp(Echo):
        opened, closed = [], []

        def reset(self, seed, row):
            self.opened.append(self)
            self.row, self.seed = row.get("n"), seed
            return super().reset(seed, row)

        def step(self, text):
            if not self.turns:
                steps.wait_for(until.get(self.row, 0), seconds)
            return super().step(text)

        def close(self):
            self.closed.append(self)

    return HeldUp


def stale_recipe(folder, model, environment, rows=8, steps=4, most=2):
    return recipe(
        folder,
        model,
        environment,
        data={"train": [{"n": n} for n in range(rows)], "shuffle": False},
        sampling={"group_size": 2, "max_tokens": 3, "max_staleness": most},
        run={"steps": steps, "prompts_per_step": 2},
    )


def trained_rows(folder):
    """The rows of each step that sampled."""
    files = sorted((folder / "run" / "samples").glob("train-*.jsonl"))
    return [[json.loads(line)["row"] for line in file.open()] for file in files]


def logged(result, name):
    return [row[name] for row in result.log_history if name in row]


def test_a_step_starts_without_its_slow_row_and_a_later_one_trains_on_it(tmp_path, model_folder, monkeypatch):
    environment = held_up(Steps(monkeypatch), {0: 1})
    result = grouptune.train(stale_recipe(tmp_path, model_folder, environment))
    rows = trained_rows(tmp_path)
    assert 0 in rows[1] + rows[2]
    assert ([len(own) for own in rows], sorted(chain(*rows))) == ([2] * 4, list(range(8)))
    assert 1 <= max(logged(result, "staleness/max")) <= 2
    assert len(environment.opened) == len(environment.closed) == 16  # none is begun that the run has no step for


@pytest.mark.slow
def test_a_step_waits_for_a_group_that_is_due(tmp_path, model_folder, monkeypatch):
    environment = held_up(Steps(monkeypatch), {0: 99}, seconds=3)
    result = grouptune.train(stale_recipe(tmp_path, model_folder, environment, rows=12, steps=6))
    assert 0 in chain(*trained_rows(tmp_path)[:3])
    assert max(logged(result, "staleness/max")) <= 2


@pytest.mark.parametrize("family", ["llama", pytest.param("lfm2", marks=pytest.mark.slow)])
def test_stale_tokens_have_their_versions_logprobs_and_a_corrected_gradient(tmp_path, monkeypatch, family):
    models, batches, gradients, forward_backward = [], [], [], TokenEngine.forward_backward

    def noting(engine, batch, watch):
        models.append(copy.deepcopy(engine.policy.model))
        metrics = forward_backward(engine, batch, watch)
        batches.append(batch)
        gradients.append({name: each.grad.clone() for name, each in engine.policy.model.named_parameters()})
        return metrics

    monkeypatch.setattr(TokenEngine, "forward_backward", noting)
    environment = held_up(Steps(monkeypatch), {0: 1, 1: 1, 2: 1})
    source = stale_recipe(tmp_path, tiny.save_model(tmp_path / "model", family), environment)
    overrides = "optimizer.learning_rate=0.01", "objective.sampler_weight_max=1.2", "sampling.group_size=4"
    grouptune.train(source, *overrides)

    vocabulary, weights = len(tiny.make_tokenizer()), []
    assert any(len(set(episode.weights_versions)) > 1 for episode in batches[1].episodes)
    for model, batch, ours in zip(models, batches, gradients, strict=True):
        versions = torch.tensor([version for episode in batch.episodes for version in episode.weights_versions])
        sampled = torch.tensor([value for episode in batch.episodes for value in episode.logprobs])
        with torch.no_grad():
            by_version = torch.stack([tiny.stock_logprobs(each, batch.episodes, 1.0, vocabulary) for each in models])
        torch.testing.assert_close(sampled, by_version.cpu()[versions, range(len(versions))], atol=1e-4, rtol=0)

        model.zero_grad()
        current = tiny.stock_logprobs(model, batch.episodes, 1.0, vocabulary).cpu()
        weights.append((current.detach() - sampled).exp().clamp(max=1.2))
        lengths = torch.tensor([len(episode.loss_positions) for episode in batch.episodes])
        (-(weights[-1] * current * batch.advantages.repeat_interleave(lengths)).sum() / lengths.sum()).backward()
        assert_same_gradients(ours, tiny.take_gradients(model))
    assert weights[1].min() < 0.9 < 1.19 < weights[1].max()


@pytest.mark.parametrize("stop", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_ctrl_c_closes_the_open_episodes_and_loses_no_row(tmp_path, model_folder, monkeypatch, request, stop):
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts by ignoring it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, usual))
    steps = Steps(monkeypatch, lambda engine: engine.weights_version + 1 == stop and signal.raise_signal(signal.SIGINT))
    environment = held_up(steps, {0: stop})
    source = stale_recipe(tmp_path, model_folder, environment, steps=8)
    with pytest.raises(KeyboardInterrupt):
        grouptune.train(source)
    assert len(trained_rows(tmp_path)) == stop
    assert 0 not in chain(*trained_rows(tmp_path))
    assert set(environment.opened) <= set(environment.closed)
    [seed], before = {each.seed for each in environment.opened if each.row == 0}, len(environment.opened)

    grouptune.train(source)
    rows = trained_rows(tmp_path)
    assert sorted(chain(*rows[:4])) == sorted(chain(*rows[4:])) == list(range(8))
    assert seed in {each.seed for each in environment.opened[before:] if each.row == 0}


class Uneven(Echo):
    def step(self, text):
        time.sleep(random.SystemRandom().choice([0, 0, 0, 0.01, 0.1]))
        return super().step(text)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "updates"),
    [
        (["sampling.max_staleness=1"], 1),
        (["sampling.max_staleness=1000", "sampling.batch_size=3"], 1),
        (["method=rloo", "objective.beta=0.1"], 1),
        (["objective.passes=2", "sampling.max_staleness=5"], 2),
    ],
)
def test_each_epoch_trains_on_every_row_once_within_the_bound(tmp_path, model_folder, overrides, updates):
    source = stale_recipe(tmp_path, model_folder, Uneven, rows=7, steps=8 * updates)
    result = grouptune.train(source, *overrides)
    rows = trained_rows(tmp_path)
    rows = [own for own in rows if own]
    assert [len(own) for own in rows] == [2, 2, 2, 1] * 2
    assert sorted(chain(*rows[:4])) == sorted(chain(*rows[4:])) == list(range(7))
    most = int(dict(each.split("=") for each in overrides).get("sampling.max_staleness", 2))
    assert 0 < max(logged(result, "staleness/max")) <= most
    assert logged(result, "sampling/importance_sampling_ratio/mean")


def test_without_rows_a_slow_seed_makes_way_too(tmp_path, model_folder, monkeypatch):
    steps, seeds, lock = Steps(monkeypatch), [], threading.Lock()

    class FirstIsSlow(Echo):
        def reset(self, seed, row):
            with lock:
                seeds.append(seed)
            assert seed != seeds[0] or steps.wait_for(1)
            return super().reset(seed, row)

    result = grouptune.train(recipe(tmp_path, model_folder, FirstIsSlow), "sampling.max_staleness=1")
    assert logged(result, "environment/errors") == [0, 0]
    assert list(Counter(seeds).values()) == [4] * 4


@pytest.mark.slow
def test_open_episodes_do_not_keep_an_evaluation_from_a_full_server(tmp_path, model_folder, monkeypatch):
    steps, places = Steps(monkeypatch), threading.Semaphore(4)

    class Limited(held_up(steps, {0: 1})):
        has_place = False

        def reset(self, seed, row):
            self.has_place = places.acquire(blocking=False)
            if not self.has_place:
                raise Unavailable("full", is_full=True)
            self.is_held_out = row["n"] >= 100
            if self.is_held_out:
                assert all(each.is_held_out or each in self.closed for each in list(self.opened))
            return super().reset(seed, row)

        def close(self):
            super().close()
            if self.has_place:
                places.release()

    source = stale_recipe(tmp_path, model_folder, Limited)
    source["data"]["eval"] = [{"n": 100 + n} for n in range(3)]
    result = grouptune.train(source, "run.eval_every=1", "sampling.eval_group_size=1")
    assert logged(result, "eval_environment/errors") == [0] * 5
    assert sorted(chain(*trained_rows(tmp_path))) == list(range(8))


@pytest.mark.slow
def test_time_limits_do_not_count_the_update(tmp_path, model_folder, monkeypatch):
    steps = Steps(monkeypatch, lambda engine: engine.weights_version == 0 and time.sleep(3))
    refusals = Counter()

    class Queued(Echo):
        def reset(self, seed, row):
            if row["n"] == 0 and (not steps.taken or refusals.total() < 2):
                refusals[steps.taken] += steps.taken
                raise Unavailable("full", is_full=True)
            return super().reset(seed, row)

    source = stale_recipe(tmp_path, model_folder, {"use": Queued, "timeout": 2, "max_outage": 2})
    assert logged(grouptune.train(source), "environment/errors") == [0] * 4
    assert refusals.total() >= 2


@pytest.mark.slow
def test_an_agent_waits_out_an_update_longer_than_its_time_limit(tmp_path, model_folder, monkeypatch):
    updating = threading.Event()
    Steps(monkeypatch, lambda engine: engine.weights_version == 0 and (updating.set(), time.sleep(5)))

    def solve(row, base_url, api_key):
        messages = [user("Begin.")]
        messages += [ask(base_url, api_key, messages)[0], user("More.")]
        if row["n"] == 0:
            updating.wait(30)
        return len(ask(base_url, api_key, messages)[0]["content"])

    source = stale_recipe(tmp_path, model_folder, Echo) | {"environment": None, "agent": {"use": solve, "timeout": 4}}
    result = grouptune.train(source)
    rows = trained_rows(tmp_path)
    assert (0 in rows[0], sorted(chain(*rows))) == (False, list(range(8)))
    assert logged(result, "stops/done") == [1] * 4


@pytest.mark.parametrize("order", [range(1000), range(999, -1, -1)], ids=["forwards", "backwards"])
def test_waiting_for_many_groups_looks_at_each_about_twice(order):
    playing, finished, asked = Playing(most_open=1), set(), []
    playing.has_finished = lambda group: asked.append(group) or group in finished
    have_finished = playing.finishing(range(1000))
    assert [finished.add(group) or have_finished() for group in order] == [False] * 999 + [True]
    assert len(asked) <= 2000


@pytest.mark.slow
@pytest.mark.parametrize(("reply_seconds", "pass_seconds", "turns"), [(0.1, 0.6, 4), (0.6, 0.01, 2)])
def test_an_ending_call_waits_only_for_replies_that_are_quicker_than_a_pass(reply_seconds, pass_seconds, turns):
    schedule, written, release = Schedule(most_open=9), [], threading.Event()

    def script(reply):
        caller = Caller(TimeLimit(30, "limit"))
        for _ in range(4):
            yield Request((1,), 1, 0)
            yield caller.start(reply)

    schedule.add([script(partial(time.sleep, reply_seconds)), script(release.wait)])
    schedule.begin_call()
    while new := schedule.take(0.01)[0]:
        time.sleep(pass_seconds)
        for completion in new:
            completion.extend([1], [0.0], [0.0], StopRules(frozenset()))
            schedule.give(completion)
        if len(written := written + new) == 3:
            schedule.end_call()
    release.set()
    assert len(written) == turns + 1


@pytest.mark.slow
def test_a_mixture_keeps_its_shares_and_its_single_turns_on_policy(tmp_path, model_folder, monkeypatch):
    source, batches, forward_backward = stale_recipe(tmp_path, model_folder, Echo), [], TokenEngine.forward_backward
    monkeypatch.setattr(TokenEngine, "forward_backward", lambda *a: (batches.append(a[1]), forward_backward(*a))[1])
    rows = {"train": [{"n": n} for n in range(4)], "shuffle": False}
    slow = {"name": "slow", "data": rows, "environment": {"use": held_up(Steps(monkeypatch), {0: 1})}}
    quick = {"name": "quick", "data": rows | {"prompt": "Say {n}"}, "rewards": [{"use": "length"}]}
    del source["data"], source["environment"]
    grouptune.train(source | {"tasks": [slow, quick]})
    trained = [{group.task: group.row for group in batch.samples} for batch in batches]
    assert [own["quick"] for own in trained] == sorted(own["slow"] for own in trained) == [0, 1, 2, 3]
    assert trained[0]["slow"] != 0
    for version, batch in enumerate(batches):
        place = [group.task for group in batch.samples].index("quick")
        assert batch.episodes[2 * place].weights_version == version


@pytest.mark.slow
def test_check_allows_for_the_waiting_that_staleness_saves(tmp_path, model_folder):
    class Slow(Echo):
        def step(self, text):
            time.sleep(1)
            return "Done.", len(text), True

    result = grouptune.check(stale_recipe(tmp_path, model_folder, Slow, most=3))
    waiting = result.metrics["time/waiting"]
    assert waiting / 4 < result.estimate.later_step_seconds < 0.8 * waiting


@pytest.mark.slow
def test_rows_that_fail_at_once_do_not_fill_a_step(tmp_path, model_folder):
    class Broken(Echo):
        def reset(self, seed, row):
            assert row["n"] not in (1, 2, 3)
            return super().reset(seed, row)

    grouptune.train(stale_recipe(tmp_path, model_folder, Broken))
    assert trained_rows(tmp_path)[0] in ([0, 1], [1, 4], [0, 4])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["objective.passes=3"], "at least 3"),
        (["images.augment=['crop']"], "images.augment"),
        (["method=distill", "distillation.teacher={}"], "GRPO and RLOO"),
    ],
)
def test_what_cannot_be_stale_is_refused_by_name(tmp_path, model_folder, overrides, message):
    with pytest.raises(InputError, match=f"sampling.max_staleness.*{message}"):
        grouptune.train(stale_recipe(tmp_path, model_folder, Echo), *(each.format(model_folder) for each in overrides))


def test_single_turns_are_refused_by_name(tmp_path, model_folder):
    source = stale_recipe(tmp_path, model_folder, Echo) | {"environment": None, "rewards": [{"use": "length"}]}
    with pytest.raises(InputError, match=r"sampling\.max_staleness.*environment"):
        grouptune.train(source, "data.prompt=Say {n}")
