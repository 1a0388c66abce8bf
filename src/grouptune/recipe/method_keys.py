"""Which keys each method reads. One that is set for another method is refused, because it would do nothing."""

from collections.abc import Iterator

from grouptune.core.errors import InputError
from grouptune.core.fields import Section
from grouptune.recipe.settings import Recipe

REINFORCING = ("grpo", "rloo")
SAMPLING = (*REINFORCING, "distill")
GIVEN = "distill, on given answers"
EVERY = (*SAMPLING, "sft", "dpo", "kto", "reward", GIVEN)

# A key that is not here has its table's entry. Without that, every method reads it.
READERS = {
    "data.completion": ("sft", "kto", GIVEN),
    **dict.fromkeys(["data.text_column", "data.train_on"], ("sft", GIVEN)),
    "data.packing": ("sft",),
    "data.cut_prompts": SAMPLING,
    "sampling": SAMPLING,
    "sampling.temperature": (*SAMPLING, GIVEN),
    "rewards": SAMPLING,
    "objective": ("grpo",),
    "objective.router_aux_loss_coef": EVERY,
    **dict.fromkeys(["objective.reward_range", "objective.normalise_advantages"], ("rloo",)),
    **{
        f"objective.{key}": REINFORCING
        for key in (
            "beta",
            "mask_truncated",
            "passes",
            "minibatches",
            "epsilon",
            "epsilon_high",
            "sampler_correction",
            "sampler_weight_min",
            "sampler_weight_max",
        )
    },
    "preference": ("dpo",),
    **{f"preference.{key}": ("dpo", "kto") for key in ("loss", "beta", "reference")},
    **{f"preference.{key}": ("kto",) for key in ("desirable_weight", "undesirable_weight")},
    "preference.center_rewards": ("reward",),
    "distillation": ("distill", GIVEN),
}
SFT_IGNORES = ("sampling", "rewards", "objective", "data")  # with a warning at most, as its stored runs rely on


def check_method_keys(recipe: Recipe) -> None:
    """Raise InputError for a key that differs from its default, and that the recipe's method does not read."""
    method = GIVEN if recipe.method == "distill" and not recipe.samples_answers else recipe.method
    for key in _changed_keys(recipe):
        table = key.partition(".")[0]
        readers = READERS.get(key) or READERS.get(table, EVERY)
        if method not in readers and not (method == "sft" and table in SFT_IGNORES):
            raise InputError(f"{key} does nothing for the method {method}. It is for: {'; '.join(readers)}")


def _changed_keys(recipe: Recipe) -> Iterator[str]:
    yield from ["rewards"] * bool(recipe.rewards)
    for table, section in recipe:
        if isinstance(section, Section) and table in {key.partition(".")[0] for key in READERS}:
            for key, field in type(section).model_fields.items():
                if key not in ("train", "eval") and getattr(section, key) != field.default:
                    yield f"{table}.{key}"
