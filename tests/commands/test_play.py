"""`grouptune play`, and the arguments of an environment's class."""

import random
from pathlib import Path

import pytest
from tiny_agents import Stage, recipe
from typer.testing import CliRunner

from grouptune.commands import app

SHOP = '''
from pathlib import Path

class Shop:
    def __init__(self, stock, price=1):
        self.stock, self.price, self.tools = stock, price, [self.take]

    def reset(self, seed, row):
        return f"Seed {seed}, {row.get('item')}\\x1b[2J"

    def take(self, count: int) -> int:
        """Takes items.

        Args:
            count: How many.
        """
        self.stock[0] -= count
        return self.stock[0]

    def step(self, text):
        return f"Heard {text!r}", self.price / self.stock[0], text == "bye"

    def close(self):
        Path("closed").touch()
'''


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("shop.py").write_text(SHOP)


def play(*arguments, typed="", status=0):
    result = CliRunner().invoke(app, ["play", *arguments], input=typed, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def test_the_starter_is_played_without_its_model():
    CliRunner().invoke(app, ["init", "environment"])
    secret = random.Random(5).randint(1, 50)
    shown = play("environment.toml", "environment.kwargs.largest=50", "--seed=5", typed=f"pass\n0\n{secret}\nunread\n")
    assert "from 1 to 50" in shown
    assert shown.endswith(
        "user:\n    | Higher.\nreward 0 (format 0)\nuser:\n    | Right.\nreward 1 (format 0, found 1)\n"
        "Ended by done. Total reward 0.8 (format -0.2, found 1)\n"
    )
    assert "Ended by max_turns. Total reward -0.8" in play("environment.toml", typed="?\n" * 9)
    assert "Ended by the end of the input." in play("consulting", typed="survey\n")


def test_a_person_calls_tools_and_writes_several_lines():
    shown = play("shop.py:Shop", "stock=[9]", "price=2", typed="take(count=5)\ntake(5)\ntake(n=1)\na\\\nb\r\nbye\n")
    assert "You can call take(count=<integer>): Takes items." in shown
    for text in (
        "tool:\n    | 4\n",
        "needs a name, and an object",
        "unexpected keyword",
        "Heard 'a\\nb'\nreward 0.5\n",
    ):
        assert text in shown
    assert "\x1b" not in shown
    assert Path("closed").exists()


def test_a_row_and_its_prompt_open_the_episode():
    Path("rows.csv").write_text("item,colour\npen,red\ncup,blue\n")
    Path("shop.toml").write_text(
        'output_dir = "run"\nmodel.name = "./missing"\ndata = { train = "rows.csv", prompt = "It is {colour}." }\n'
        'environment = { use = "shop.py:Shop", kwargs = { stock = [1] }, eval_seed = 7 }'
    )
    assert "    | It is blue.\nuser:\n    | Seed 7, cup" in play("shop.toml", "--row=2")
    assert "has 2 rows" in play("shop.toml", "--row=3", status=2)


def test_a_failure_is_shown_with_its_line_and_the_environment_is_closed():
    shown = play("shop.py:Shop", "stock=[0]", typed="hello\n", status=1)
    assert "self.price / self.stock[0]" in shown
    assert Path("closed").exists()


@pytest.mark.parametrize("command", ["play", "serve"])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["shop.py:Shop", "stok=[1]"], "unexpected keyword argument 'stok'. Shop takes stock, price"),
        (["shop.py:Shop"], "missing a required argument: 'stock'"),
        (["consulting", "size=1"], "Consulting takes no arguments"),
        (["shop.py"], '"file.py:Class"'),
        (["none.toml"], "No such file"),
    ],
)
def test_wrong_arguments_are_named(command, arguments, message):
    result = CliRunner().invoke(app, [command, *arguments])
    assert (result.exit_code, message in result.output) == (2, True), result.output


def test_each_episode_gets_its_own_copy_of_the_arguments(tmp_path, model_folder):
    class Pile:
        def __init__(self, cards):
            self.cards = cards

        def reset(self, seed, row):
            return "Draw."

        def step(self, text):
            return "", self.cards["left"].pop(), True

    source = recipe(tmp_path, model_folder, {"use": Pile, "kwargs": {"cards": {"left": [1, 5]}}})
    assert Stage(source).collect().metrics.items() >= {"reward": 5, "environment/errors": 0}.items()
