"""Every key that takes a number refuses one that nothing could be done with."""

import pytest
from pydantic import ValidationError

import grouptune
from grouptune.core.fields import Section
from grouptune.recipe.settings import Recipe

SECTIONS = [kind for kind in [*Section.__subclasses__(), Recipe] if kind.__module__.startswith("grouptune.")]


@pytest.mark.parametrize("number", [1e300, -1e300, 1e-300, 10**40, [1e300, 1e300]], ids=lambda n: str(n)[:8])
def test_no_key_takes_a_number_beyond_fp32(number):
    assert Recipe in SECTIONS
    for section in SECTIONS:
        for key in section.model_fields.keys() - {"train", "eval"}:  # those take any rows
            with pytest.raises(ValidationError) as caught:
                section.model_validate({key: number})
            assert (key,) in {problem["loc"][:1] for problem in caught.value.errors()}


@pytest.mark.parametrize(
    "override",
    [
        "run.epochs=1e300",
        "run.epochs=1e20",
        "run.epochs=1e-12",
        f"run.steps={10**18}",
        f"run.save_every={10**20}",
        f"run.prompts_per_step={10**12}",
        f"sampling.group_size={10**9}",
        f"sampling.eval_group_size={10**9}",
        f"objective.passes={10**12}",
        f"objective.resample_tries={10**12}",
        f"adapter.rank={10**12}",
        f"run.token_budget={2**63 - 1}",
        "optimizer.learning_rate=1e20",
        "rewards.1.weight=1e300",
        "preference.loss={sigmoid=1e300}",
    ],
)
def test_an_absurd_number_is_refused_with_its_key(project, override):
    with pytest.raises(grouptune.InputError, match=rf"grpo\.toml: {override.partition('=')[0]}"):
        grouptune.train(project, override)


def test_a_huge_limit_means_none(project):
    limits = ["run.save_every", "run.eval_every", "sampling.batch_size", "sampling.top_k"]
    limits += ["data.max_length", "data.train_rows", "optimizer.max_grad_norm", "objective.epsilon", "seed"]
    assert grouptune.train(project, *(f"{key}={2**63 - 1}" for key in limits)).model_dir.is_dir()
