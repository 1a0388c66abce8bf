"""`grouptune sweep`."""

from functools import partial
from pathlib import Path

import pytest
from command_line import log_of, refusal, run

import grouptune
from grouptune.engine.optimizer import Optimizer
from grouptune.recipe.loading import load_recipe
from grouptune.recipe.sweeps import sweep_recipes

RATES = "optimizer.learning_rate=0,0.02,0.001"


@pytest.mark.parametrize(
    ("override", "values"),
    [
        ("optimizer.learning_rate=1e-5,3e-5,0.00001", [1e-5, 3e-5]),
        ("optimizer.learning_rate=[1e-5, 3e-5]", [1e-5, 3e-5]),
        ("objective.loss=grpo, dapo", ["grpo", "dapo"]),
        ("objective.loss=[grpo,dapo]", ["grpo", "dapo"]),
        ("data.shuffle=true,false", [True, False]),
        ('data.prompt="A, {text}","a, {text}"', ["A, {text}", "a, {text}"]),
        ('sampling.stop=["a","b"],["c"],[]', [["a", "b"], ["c"], []]),
        ("model.name=org/one,other/one", ["org/one", "other/one"]),
    ],
)
def test_each_listed_value_gets_a_folder_of_its_own(project, override, values):
    table, key = override.partition("=")[0].split(".")
    recipes = sweep_recipes(partial(load_recipe, project), [override, 'run.stop_on=["saturated", "frozen"]'])
    assert [getattr(getattr(recipe, table), key) for recipe in recipes] == values
    assert all(recipe.run.stop_on == ["saturated", "frozen"] for recipe in recipes)
    assert len({recipe.output_dir.lower() for recipe in recipes}) == len(values)
    assert {Path(recipe.output_dir).parent for recipe in recipes} == {project.with_name("run-sweep")}


def test_a_runs_folder_does_not_depend_on_the_order_or_the_other_values(project):
    few = sweep_recipes(partial(load_recipe, project), ["seed=1,2", "rewards.0.weight=0.5,2"])
    more = sweep_recipes(partial(load_recipe, project), ["rewards.0.weight=3,2,0.50", "seed=2,1"])
    assert (len(few), len(more)) == (4, 6)
    assert all(recipe in more for recipe in few)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["seed=1"], "list the values of at least one key"),
        (["seed=1,2", "seed=3"], "given twice"),
        (["sed=1,2"], "Did you mean 'seed'?"),
        (["optimizer.learning_rate=0.1,-1"], "optimizer.learning_rate"),
        (["objective.loss=dapo,dappo"], "objective.loss: there is no loss 'dappo'"),
        (["data.eval=validation.jsonl,none.jsonl"], "none.jsonl: No such file"),
        (["seed=1,2", "data.prompt=Well, {text}"], "double quotes"),
        (["output_dir=a,b"], "output_dir takes one value"),
        ([f"{key}={','.join(map(str, range(1, 900)))}" for key in ("seed", "run.steps")], "808,201 runs"),
    ],
)
def test_a_mistake_in_any_run_is_found_before_the_first_starts(project, overrides, message):
    assert message in refusal("sweep", project, *overrides)
    assert not project.with_name("run-sweep").exists()


def test_a_sweep_needs_held_out_rows(project):
    project.write_text(project.read_text().replace('eval = "validation.jsonl"', ""))
    assert "set data.eval or data.hold_out" in refusal("sweep", project, RATES)


@pytest.mark.slow
def test_a_stopped_sweep_resumes_and_ranks_runs_that_equal_separate_ones(project, monkeypatch):
    recipe, steps, step = project.with_stem("sft"), [], Optimizer.step

    def stopping(self, number, *rest):
        steps.append(number)
        if len(steps) == 4:
            raise KeyboardInterrupt
        return step(self, number, *rest)

    monkeypatch.setattr(Optimizer, "step", stopping)
    run("sweep", recipe, RATES, "run.save_every=1", status=130)
    table = run("sweep", recipe, RATES, "run.save_every=1").stdout
    assert steps == [1, 2, 1, 2, 2, 1, 2]

    losses = {path.name: log_of(path)[-2]["eval_loss"] for path in project.with_name("sft-sweep").iterdir()}
    assert [line.split()[:2] for line in table.splitlines()[2:5]] == [
        [str(rank), name] for rank, name in enumerate(sorted(losses, key=losses.get), 1)
    ]
    assert "optimizer.learning_rate" in table.splitlines()[1]
    alone = grouptune.train(recipe, "optimizer.learning_rate=0.02")
    assert alone.log_history[-2]["eval_loss"] == losses["optimizer.learning_rate=0.02"]


@pytest.mark.slow
def test_a_run_that_fails_does_not_stop_the_others(project):
    project.with_name("bad.py").write_text("def letters(**_):\n    raise OSError('down')\n")
    result = run("sweep", project, "rewards.0.use=bad.py:letters,my_rewards.py:letters", "run.steps=1", status=1)
    assert "1 of 2 runs failed: rewards.0.use=bad.py-letters" in result.stderr
    assert "Held-out reward" in result.stdout
    assert len(list(project.parent.glob("run-sweep/*/final"))) == 1
