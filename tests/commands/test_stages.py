"""A mistake in a later recipe of a command is found before the first one starts."""

import pytest
from command_line import log_of, refusal, run


@pytest.fixture
def second(project, model_folder):
    """The GRPO recipe of `project`, which starts from the run of the SFT recipe beside it."""
    project.write_text(project.read_text().replace(model_folder, "./sft"))
    return project


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"train.jsonl"', '"trian.jsonl"', "trian.jsonl: No such file"),
        ('"validation.jsonl"', '"broken.jsonl"', "broken.jsonl, line 2: there is no value for 'text'"),
        ("{text}", "{txt}", "Did you mean 'text'?"),
        ("[data]", "[data]\nmax_length = 5", "the prompt has 36 tokens"),
        ("[data]", '[data]\nbalance = "labels"', "Did you mean 'label'?"),
        (":letters", ":leters", "Did you mean 'letters'?"),
        ("my_rewards.py", "unparsable.py", "unparsable.py"),
        ('use = "label"', 'use = "label"\ncolumn = "emotion"', "no column 'emotion'"),
        ('"./sft"', '"./stf"', "no such folder"),
        ('"./sft"', '"./sft/finl"', "no such folder"),
        ("[model]", '[model]\nchat_template = "none.jinja"', "none.jinja"),
        ("[model]", '[model]\ndevice = "cuda"', "cuda"),
        ("[model]", '[adapter]\ntarget_modules = ["nothing"]\n[model]', "nothing"),
        ("[optimizer]", '[optimizer]\nschedule = "cosine_with_min_lr"', "min_lr"),
        ("[run]", '[run]\nkeep_best = "eval_rewrad"', "Did you mean 'eval_reward'?"),
        ("[run]", '[run]\nkeep_best = "eval_rewards/labl/mean"', "Did you mean 'eval_rewards/label/mean'?"),
        ("[run]", '[run]\nreport_to = "tensorbaord"', "Did you mean 'tensorboard'?"),
        ('output_dir = "run"', 'output_dir = "taken"', "is not empty"),
        ('output_dir = "run"', 'output_dir = "sft"', "an output_dir of its own"),
    ],
)
def test_a_mistake_in_the_second_recipe_is_found_before_the_first_starts(second, old, new, message):
    folder = second.parent
    (folder / "broken.jsonl").write_text('{"text": "a", "label": "x"}\n{"label": "x"}\n')
    (folder / "unparsable.py").write_text("def letters(:\n")
    (folder / "taken").mkdir()
    (folder / "taken" / "notes.txt").touch()
    text = second.read_text().replace(old, new)
    second.write_text(text.replace('"my_rewards.py:letters"', '"length"') if "labl" in new else text)
    error = run("train", folder / "sft.toml", second, status=2).stderr
    assert not (folder / "sft").exists()
    assert message in error
    assert "error: " + ("each recipe" if "of its own" in message else f"{second}: ") in error


@pytest.mark.slow
def test_recipes_in_the_wrong_order_are_refused_and_in_the_right_one_they_resume(second):
    first = second.with_stem("sft")
    assert "no such folder" in refusal("train", second, first)
    second.write_text(second.read_text().replace('"./sft"', '"sft/final"'))  # which could be a hub id
    run("train", first, second)
    assert run("train", first, second).stderr.count("has finished already") == 2
    second.write_text(second.read_text().replace("weight = 0.5", "weight = 0.7"))
    assert "rewards.1.weight was 0.5" in refusal("train", first, second, "run.steps=3")
    assert log_of(first.with_suffix(""))[-1]["step"] == 2


@pytest.mark.slow
def test_code_that_reads_the_first_runs_files_is_checked_once_they_exist(second):
    code = second.with_name("my_rewards.py")
    code.write_text(f"open({str(second.parent / 'sft' / 'final' / 'config.json')!r}).close()\n{code.read_text()}")
    assert "is checked when that has finished" in run("train", second.with_stem("sft"), second, "run.steps=1").stderr
    assert (second.parent / "run" / "final").is_dir()


@pytest.mark.slow
def test_a_reward_model_that_is_yet_to_be_trained_can_be_named(project, model_folder):
    folder = project.parent
    (folder / "pairs.jsonl").write_text('{"prompt": "a", "chosen": " b", "rejected": " c"}')
    (first := folder / "judge.toml").write_text(
        f'method = "reward"\noutput_dir = "judge"\nmodel.name = "{model_folder}"\ndata.train = "pairs.jsonl"'
    )
    text = project.read_text()
    project.write_text(text.replace(model_folder, "./judge"))
    assert "must be a model that writes text" in refusal("train", first, project)
    project.write_text(text.replace('use = "label"', 'use = "model"\nmodel = "./judge"'))
    run("train", first, project)
    assert "rewards/model/mean" in log_of(folder / "run")[1]
