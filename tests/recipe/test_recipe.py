import re

import pytest

from grouptune.core.errors import InputError
from grouptune.core.validation import known_keys, validate_settings
from grouptune.engine.settings import OptimizerSettings
from grouptune.recipe.loading import load_recipe
from grouptune.recipe.settings import Recipe
from grouptune.training.job import check_names


def test_overrides_are_toml_values_or_else_strings(project):
    overrides = ["seed=3", "optimizer.learning_rate=1", "objective.loss=grpo", 'sampling.stop=["a=b"]']
    recipe = load_recipe(project, [*overrides, "rewards.1.weight=2", "data.prompt=Say {text}", "run.epochs=2"])
    assert (recipe.seed, recipe.optimizer.learning_rate, recipe.objective.loss) == (3, 1.0, "grpo")
    assert (recipe.sampling.stop, recipe.rewards[1].weight, recipe.data.prompt) == (["a=b"], 2, "Say {text}")
    assert (recipe.run.steps, recipe.run.epochs) == (None, 2)


def test_relative_paths_start_at_the_recipe_and_hub_ids_stay(project):
    (project.parent / "models" / "mine").mkdir(parents=True)
    recipe = load_recipe(project, ["model.name=models/mine", "data.eval=openai/gsm8k"])
    assert recipe.output_dir == str(project.parent / "run")
    assert recipe.data.train == str(project.parent / "train.jsonl")
    assert recipe.rewards[0].use == f"{project.parent / 'my_rewards.py'}:letters"
    assert (recipe.model.name, recipe.data.eval) == (str(project.parent / "models" / "mine"), "openai/gsm8k")


def test_a_link_keeps_its_name(project):
    (project.parent / "link.jsonl").symlink_to("blob")
    assert load_recipe(project, ["data.train=link.jsonl"]).data.train == str(project.parent / "link.jsonl")


def test_a_recipe_saved_on_windows_is_the_same(project):
    expected = load_recipe(project)
    project.write_bytes(project.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert load_recipe(project) == expected


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimizer.lerning_rate=1", "Did you mean 'optimizer.learning_rate'"),
        ("learning_rate=1", "Did you mean 'optimizer.learning_rate'"),
        ("run.group_size=4", "Did you mean 'sampling.group_size'"),
        ("samplng.top_k=4", "Did you mean 'sampling'"),
        ("rewards.0.wieght=2", "Did you mean 'rewards.weight'"),
        ("run.zzz=1", "The keys here are: 'steps'"),
        ("objective.loss=dpo", "objective.loss: .*'dapo'"),
        ("sampling.group_size=1", "sampling.group_size: .* 2"),
        ("run.steps=true", "run.steps"),
        ("optimizer.learning_rate=nan", "finite"),
        ("rewards=[]", "at least one"),
        ("rewards.0.column=x", "built-in rewards 'json', 'judge', 'label', .* only"),
        ("rewards.5.weight=1", "names nothing"),
        ("seed.x=1", "seed"),
        ("model={}", "'model.name' is missing"),
        ('data.prompt=[{role="user"}]', "'data.prompt.0.content' is missing"),
        ("seed", "key=value"),
        ('data=[{train="a.csv"}, {train="b.csv"}]', r"\[\[data\]\] appears more than once.* in data.train"),
        ("run=[{steps=1}]", r"\[\[run\]\] makes a list of tables.* Write \[run\], once"),
        ('rewards={use="label"}', r"Write \[\[rewards\]\]"),
        ("model=gpt2", "model: must be a table, not 'gpt2'"),
        ("run.save_every=often", "run.save_every: must be a whole number or 'epoch', not 'often'"),
        ("run.save_every=0", "run.save_every: must be greater than 0, not 0"),
        ('data.prompt=["Hi"]', "data.prompt.0: must be a table, not 'Hi'"),
        ('data.prompt=[{role="user", text="Hi"}]', "The keys here are: 'role', 'content'"),
    ],
)
def test_a_mistake_is_explained(project, override, message):
    with pytest.raises(InputError, match=message):
        check_names(load_recipe(project, [override]))


@pytest.mark.parametrize("value", [5, -1.5, "", "x", True, [], [5], [[]], {"a": 1}, [{"a": 1}]], ids=str)
def test_no_message_shows_the_inner_workings(project, value):
    messages = []
    for key in known_keys(Recipe):
        try:
            load_recipe(project, [(key.replace("rewards.", "rewards.0."), value)])
        except InputError as error:
            messages.append(str(error).removeprefix(str(project)))
    inner = re.compile(
        r"[a-z]Settings|Template|instance of|Input should|function-|constrained|\.(str|int|bool|float)\b"
    )
    assert len(messages) > 40
    assert [message for message in messages if inner.search(message)] == []


def test_one_table_is_checked_alone():
    assert validate_settings(OptimizerSettings, {"learning_rate": 1}, "optimizer").learning_rate == 1
    with pytest.raises(
        InputError, match=r"unknown key 'optimizer.lerning_rate'. Did you mean 'optimizer.learning_rate'"
    ):
        validate_settings(OptimizerSettings, {"lerning_rate": 1}, "optimizer")
    with pytest.raises(InputError, match=r"^optimizer: must be a table, not 3$"):
        validate_settings(OptimizerSettings, 3, "optimizer")
