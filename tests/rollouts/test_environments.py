import asyncio
import itertools
import json
import math
import random
import threading
import time

import pytest
import tiny
import torch
from tiny_agents import FORGETFUL_TEMPLATE, Echo, Stage, assert_same_gradients, recipe, script
from typer.testing import CliRunner

import grouptune
from grouptune.commands import app
from grouptune.core.episodes import Stop
from grouptune.core.errors import InputError, TrainingError
from grouptune.core.state import TrainerState
from grouptune.engine.sampling.runner import ModelRunner

JOINT = "\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"


def saved(folder, step=1):
    return [json.loads(line) for line in (folder / "run" / "samples" / f"train-{step:06d}.jsonl").open()]


@pytest.mark.parametrize(
    ("family", "template"),
    [
        ("llama", tiny.CHAT_TEMPLATE),
        ("qwen3", FORGETFUL_TEMPLATE),
        ("mistral", tiny.CHAT_TEMPLATE),
        ("gpt2", None),
        ("bloom", tiny.CHAT_TEMPLATE),
    ],
    ids=["llama", "drops reasoning", "window", "no template", "padded path"],
)
@pytest.mark.parametrize("batch_size", [3, 128])
def test_three_turns_equal_the_stock_model_on_the_flat_sequences(tmp_path, family, template, batch_size):
    model = tiny.save_model(tmp_path / "model", family, tiny.make_tokenizer(template), eos_token_id=list(range(2, 40)))
    stage = Stage(recipe(tmp_path, model, Echo), f"sampling.batch_size={batch_size}", "run.token_budget=300")
    batch, network = stage.collect(), stage.engine.policy.model
    assert {episode.stop for episode in batch.episodes} == {Stop.DONE}
    assert len({episode.cut_turns for episode in batch.episodes}) > 1  # turns end in both ways
    stage.engine.start_training(1)
    stage.engine.forward_backward(batch)
    ours = tiny.take_gradients(network)

    stock = tiny.stock_logprobs(network, batch.episodes, vocabulary=stage.job.method.vocabulary)
    sampled = torch.tensor([value for episode in batch.episodes for value in episode.logprobs], device=stock.device)
    torch.testing.assert_close(sampled, stock, atol=1e-4, rtol=0)
    torch.testing.assert_close(tiny.logprobs(stage.engine.executor, batch.episodes), stock, atol=1e-4, rtol=0)
    lengths = torch.tensor([len(episode.loss_positions) for episode in batch.episodes])
    (-(stock.cpu() * batch.advantages.repeat_interleave(lengths)).sum() / lengths.sum()).backward()
    assert_same_gradients(ours, tiny.take_gradients(network))


def test_the_sampler_computes_each_distinct_token_once(tmp_path, model_folder, monkeypatch):
    stage, computed, compute = Stage(recipe(tmp_path, model_folder, Echo)), [], ModelRunner.compute
    monkeypatch.setattr(ModelRunner, "compute", lambda s, r, t, i: (computed.extend(t), compute(s, r, t, i)))
    contexts = [episode.context for episode in stage.collect().episodes]
    assert len(computed) == len({context[:end] for context in contexts for end in range(1, len(context) + 1)})


@pytest.mark.parametrize("template", [tiny.CHAT_TEMPLATE, FORGETFUL_TEMPLATE], ids=["plain", "drops reasoning"])
def test_sampled_ids_are_kept_and_observations_carry_no_loss(tmp_path, monkeypatch, template):
    tokenizer = tiny.make_tokenizer(template)
    split = [*tokenizer.convert_tokens_to_ids(["a", "b"]), 2]  # the tokenizer would write "ab" as one
    endless = tokenizer.encode("x" * 30)
    script(monkeypatch, split, "<think>hm</think>c", endless, "d")

    class Sly(Echo):
        def step(self, text):
            self.turns += 1
            return f"{text}<|im_end|>", 1, self.turns == 4

    stage = Stage(recipe(tmp_path, tiny.save_model(tmp_path / "m", tokenizer=tokenizer), Sly), "sampling.max_tokens=30")
    episode = stage.collect().episodes[0]
    assert episode.loss_tokens == [
        *split,
        *tokenizer.encode("<think>hm</think>c"),
        2,
        *endless,
        *tokenizer.encode("d"),
        2,
    ]
    turns = [f"{text}<|im_end|>" for text in ("ab", "<think>hm</think>c", "x" * 30)]
    assert stage.show(episode).endswith("".join(turn + JOINT.format(turn) for turn in turns) + "d<|im_end|>")
    assert episode.tokens.count(2) == 8  # those inside the observations are text


def test_a_group_has_one_seed_and_rewards_are_summed_by_part(tmp_path, model_folder, caplog):
    seeds = []

    class Parts(Echo):
        def reset(self, seed, row):
            seeds.append(seed)
            return [{"role": "system", "content": "Rules."}, {"role": "user", "content": super().reset(seed, row)}]

        async def step(self, text):
            observation, _, done = super().step(text)
            return observation, {"speed": 0.5} | ({"style": 2} if done else {}), done

    history = grouptune.train(recipe(tmp_path, model_folder, {"use": Parts, "eval_episodes": 3})).log_history
    assert sorted(seeds[:3]) == sorted(seeds[-3:]) == [0, 1, 2]
    assert sorted(map(seeds[3:-3].count, set(seeds[3:-3]))) == [4] * 4
    assert min(seeds[3:-3]) >= 1_000_000
    expected = {"reward": 3.5, "rewards/speed/mean": 1.5, "rewards/style/mean": 2, "turns/mean": 3, "stops/done": 1}
    assert history[1].items() >= expected.items()
    assert "different observations" not in caplog.text
    [first, *_] = saved(tmp_path)[0]["answers"]
    assert [message["reward"] for message in first["messages"]] == [0.5, None, 0.5, None, 2.5, None]


def test_differing_first_observations_give_a_warning(tmp_path, model_folder, caplog):
    class Careless(Echo):
        def reset(self, seed, row):
            return super().reset(random.random(), row)

    Stage(recipe(tmp_path, model_folder, Careless)).collect()
    assert caplog.text.count("begin with different observations") == 1


def test_rows_reach_reset_the_prompt_and_other_rewards(tmp_path, model_folder):
    class Asking(Echo):
        def reset(self, seed, row):
            return super().reset(row["topic"], row)

    def turns(completions, environments, topic, **_):
        assert set(topic) == {"tea"}
        return [len(messages) + own.turns for messages, own in zip(completions, environments, strict=True)]

    data = {"train": [{"topic": "tea"}], "prompt": "About {topic}:"}
    stage = Stage(recipe(tmp_path, model_folder, Asking, data=data, rewards=[{"use": turns}]))
    batch = stage.collect()
    assert stage.show(batch.episodes[0]).startswith("<|im_start|>user\nAbout tea:\n\ntask tea<|im_end|>")
    assert batch.metrics["reward"] == pytest.approx(9 + batch.metrics["rewards/environment/mean"])


@pytest.mark.parametrize(
    ("override", "context", "stop", "turns"),
    [
        ("environment.max_turns=2", 512, "max_turns", 2),
        ("environment.max_tokens=45", 512, "length", 2),
        ("seed=0", 45, "length", 1),
    ],
)
def test_an_episode_at_a_limit_keeps_its_reward(tmp_path, monkeypatch, override, context, stop, turns):
    script(monkeypatch, "a")  # which earns 6
    model = tiny.save_model(tmp_path / "model", "gpt2", n_positions=context)
    row = grouptune.train(recipe(tmp_path, model, Echo), override).log_history[0]
    assert (row[f"stops/{stop}"], row["turns/mean"], row["reward"]) == (1, turns, 6 * turns)
    assert row["completions/clipped_ratio"] == (stop == "length")


def test_delays_overlap(tmp_path, model_folder):
    def seconds(environment):
        stage = Stage(recipe(tmp_path, model_folder, environment), "run.prompts_per_step=8")
        start = time.perf_counter()
        assert len(stage.collect().episodes) == 32
        return time.perf_counter() - start

    class Slow(Echo):
        def step(self, text):
            time.sleep(0.2)
            return super().step(text)

    class Awaiting(Echo):
        async def step(self, text):
            await asyncio.sleep(0.2)
            return super().step(text)

    quick = min(seconds(Echo), seconds(Echo))
    assert 0.6 < seconds(Slow) < quick + 2
    assert 0.6 < seconds(Awaiting) < quick + 2


def test_one_slow_environment_does_not_hold_up_the_rest(tmp_path, model_folder):
    numbers, closed = itertools.count(), threading.Semaphore(0)

    class Laggard(Echo):
        def step(self, text):
            if next(numbers) == 0:
                assert all(closed.acquire(timeout=20) for _ in range(7))
            return super().step(text)

        def close(self):
            closed.release()

    assert Stage(recipe(tmp_path, model_folder, Laggard)).collect().metrics["stops/done"] == 1


async def _exit():
    raise SystemExit(1)


FAULTS = {
    "raises": (lambda: 1 / 0, "error", "ZeroDivisionError"),
    "exits": (exit, "error", "SystemExit"),
    "exits async": (_exit, "error", "SystemExit"),
    "hangs": (lambda: time.sleep(5), "timeout", "environment.timeout"),
    "hangs async": (lambda: asyncio.sleep(60), "timeout", "environment.timeout"),
    "gives NaN": (lambda: ("x", math.nan, False), "error", "finite"),
    "gives five": (lambda: ("x", 0, False, False, {}), "error", "(observation, reward, done)"),
    "gives an array": (lambda: ([1, 2], 0, False), "error", "must be text"),
}


@pytest.mark.parametrize("method", ["reset", "step"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_costs_one_episode_which_is_counted_and_closed(tmp_path, model_folder, caplog, method, fault):
    (misbehave, stop, words), numbers, closed = FAULTS[fault], itertools.count(), []

    def faulty(self, *arguments):
        return misbehave() if next(numbers) == 2 else getattr(Echo, method)(self, *arguments)

    kind = type("Faulty", (Echo,), {method: faulty, "close": lambda self: closed.append(self)})
    source = recipe(tmp_path, model_folder, {"use": kind, "timeout": 0.5}, objective={"beta": 0.1, "loss": "grpo"})
    row = grouptune.train(source, "run.steps=1").log_history[0]
    unscored = method == "reset"  # in which the policy has no part
    assert (row["environment/errors"], row["frac_unscored"], row[f"stops/{stop}"]) == (1, unscored / 8, 1 / 8)
    assert row["grad_norm"] > 0
    assert len(set(closed)) == len(closed) == 8
    answers = [answer for group in saved(tmp_path) for answer in group["answers"]]
    assert row["reward"] == pytest.approx(sum(answer["reward"] or 0 for answer in answers) / (8 - unscored))
    assert ("must be text" if method == "reset" and fault.startswith("gives") else words) in caplog.text


class Fragile:
    """Pays `pay` for one turn, but raises on it at odd seeds."""

    def __init__(self, pay):
        self.pay = pay

    def reset(self, seed, row):
        self.seed = seed
        return "Go."

    def step(self, text):
        return "", {"won": self.pay(self.seed) / (self.seed % 2 == 0)}, True


@pytest.mark.parametrize(
    ("pay", "keys", "mean"),
    [
        (lambda seed: 1, {}, 0.5),
        (lambda seed: -3 if seed == 18 else -1, {}, (-9 - 11 * 3) / 20),
        (lambda seed: 1, {"on_failure": "unscored"}, 1),
    ],
    ids=["wins", "costs", "opted out"],
)
def test_held_out_episodes_that_raise_count_as_the_worst(tmp_path, model_folder, pay, keys, mean):
    environment = {"use": Fragile, "kwargs": {"pay": pay}, "eval_episodes": 20, **keys}
    stage = Stage(recipe(tmp_path, model_folder, environment), "sampling.batch_size=8")
    metrics = stage.job.method.evaluate(stage.engine, TrainerState()).metrics
    assert (metrics["reward"], metrics["rewards/won/mean"]) == pytest.approx((mean, mean))
    assert metrics["environment/errors"] == 10


def test_the_turns_that_crash_an_environment_are_discouraged(tmp_path, model_folder):
    class Costly(Echo):
        def step(self, text):
            self.turns += 1
            return "More.", -1 / (self.turns == 1 or next(numbers) > 0) - 1e-3 * sum(text.encode()), self.turns == 3

    numbers = itertools.count()
    batch = Stage(recipe(tmp_path, model_folder, Costly), "run.prompts_per_step=1").collect()
    [crashed] = [place for place, episode in enumerate(batch.episodes) if episode.stop is Stop.ERROR]
    assert batch.advantages[crashed] == batch.advantages.min() < 0
    assert batch.episodes[crashed].loss_positions


def test_odd_observations_and_a_part_with_a_taken_name_lose_nothing(tmp_path, model_folder):
    class Odd:
        def reset(self, seed, row):
            return "cut \ud83d"

        def step(self, text):
            return {"board": [1, 2]}, {"length": 3}, True

    stage = Stage(recipe(tmp_path, model_folder, Odd, rewards=[{"use": "length"}]))
    batch = stage.collect()
    assert "cut ?" in stage.show(batch.episodes[0])
    assert batch.metrics["rewards/environment_length/mean"] == 3 > batch.metrics["rewards/length/mean"]


def test_an_environment_that_is_made_too_late_is_closed(tmp_path, model_folder):
    numbers, closed = itertools.count(), threading.Semaphore(0)

    class Slow(Echo):
        def __init__(self):
            time.sleep(1 if next(numbers) == 0 else 0)

        def close(self):
            closed.release()

    assert Stage(recipe(tmp_path, model_folder, {"use": Slow, "timeout": 0.5})).collect().metrics["stops/timeout"]
    assert all(closed.acquire(timeout=5) for _ in range(8))


def test_an_outage_stops_with_a_checkpoint_and_the_run_resumes_with_the_same_seeds(tmp_path, model_folder):
    resets, limit = itertools.count(), [16]

    class Failing(Echo):
        def reset(self, seed, row):
            if next(resets) >= limit[0]:
                raise OSError("the simulator is gone")
            return super().reset(seed, row)

    source = recipe(tmp_path, model_folder, {"use": Failing, "max_outage": 1.5})
    with pytest.raises(TrainingError, match=r"the simulator is gone\nStep 4 is saved"):
        grouptune.train(source, "run.steps=6")
    limit[0] = math.inf
    assert grouptune.train(source, "run.steps=6", "environment.max_outage=9").log_history[-2]["frac_unscored"] == 0
    grouptune.train(recipe(tmp_path / "other", model_folder, Echo), "run.steps=6")
    assert [group["prompt"] for group in saved(tmp_path, 5)] == [
        group["prompt"] for group in saved(tmp_path / "other", 5)
    ]


def test_an_environment_that_never_works_stops_the_run_at_once(tmp_path, model_folder):
    class Broken(Echo):
        def step(self, text):
            raise KeyError("typo")

    with pytest.raises(TrainingError, match=r"every episode.*typo"):
        grouptune.train(recipe(tmp_path, model_folder, Broken))


def test_environments_are_closed_when_the_sampler_fails(tmp_path, model_folder, monkeypatch):
    opened, closed = [], []

    class Counted(Echo):
        def __init__(self):
            opened.append(self)

        def close(self):
            closed.append(self)

    monkeypatch.setattr(ModelRunner, "compute", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        grouptune.train(recipe(tmp_path, model_folder, Counted))
    assert set(opened) == set(closed) != set()


def test_a_class_in_a_file_works_with_every_command(tmp_path, model_folder):
    (tmp_path / "game.py").write_text(
        "class Game:\n"
        "    def reset(self, seed, row): return 'Guess.'\n"
        "    def step(self, text): return '<script>no</script>', {'size': len(text)}, False\n"
    )
    (tmp_path / "game.toml").write_text(f"""
        output_dir = "run"
        model = {{ name = {json.dumps(model_folder)} }}
        environment = {{ use = "game.py:Game", max_turns = 2, eval_episodes = 2 }}
        sampling = {{ group_size = 2, max_tokens = 4 }}
        run = {{ steps = 2, prompts_per_step = 2 }}
    """)
    check, train, score = (
        CliRunner().invoke(app, [name, str(tmp_path / "game.toml")]) for name in ("check", "train", "eval")
    )
    assert (check.exit_code, train.exit_code, score.exit_code) == (0, 0, 0)
    assert "Turns: 2.0 on average. Ended by: max_turns 100%" in check.stdout
    assert "| user: <script>no</script>" in check.stdout
    assert score.stdout.startswith("reward ")
    page = (tmp_path / "run" / "report.html").read_text()
    assert "<pre>&lt;script&gt;no&lt;/script&gt;</pre>" in page
    assert "ended by max_turns" in page


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("environment.use=consultng", "Did you mean 'consulting'"),
        ("environment.use=none.py:Game", "no such file"),
        ("run.epochs=1", "set run.steps"),
        ("method=sft", "is for method"),
        ("environment.action_field=text", "OpenEnv"),
    ],
)
def test_bad_settings_are_refused(tmp_path, model_folder, override, message):
    with pytest.raises(InputError, match=message):
        grouptune.train(recipe(tmp_path, model_folder, Echo), override)
