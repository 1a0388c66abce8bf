"""Check a recipe's [[rewards]] tables, and build the named rewards that they describe."""

import importlib
import pkgutil
from collections.abc import Callable, Sequence

from grouptune.core.errors import InputError, suggestion
from grouptune.core.fields import callable_name
from grouptune.rewards import builtin
from grouptune.rewards.functions import KEYS, FunctionReward
from grouptune.rewards.protocol import BUILT_IN, Reward, RewardSetup, Rows, SequenceScorer
from grouptune.rewards.settings import RewardSettings
from grouptune.usercode.calling import Importer

for _module in pkgutil.iter_modules(builtin.__path__):
    if not _module.name.endswith("_worker"):  # those run in processes of their own
        importlib.import_module(f"{builtin.__name__}.{_module.name}")


def check_reward(reward: RewardSettings) -> None:
    """Raise InputError if a [[rewards]] table names an unknown reward, or has a key that its reward does not read."""
    use = reward.use
    if isinstance(use, str) and ".py:" not in use and use not in BUILT_IN:
        raise InputError(
            f"{use!r} is not a built-in reward. {suggestion(use, BUILT_IN)} "
            'Name a function of your own as "file.py:function".'
        )
    is_function = not isinstance(use, str) or ".py:" in use
    for key in sorted(reward.model_fields_set):
        owners = sorted(owner for owner, (_, keys) in BUILT_IN.items() if key in keys)
        if (owners or key in KEYS) and use not in owners and not (is_function and key in KEYS):
            built_in = [f"the built-in reward{'s' * (len(owners) > 1)} {', '.join(map(repr, owners))}"] * bool(owners)
            users = " and of ".join(built_in + ["your own functions"] * (key in KEYS))
            raise InputError(f"rewards: {key!r} is a key of {users} only")
    if is_function and reward.concurrency and not reward.per_answer:
        raise InputError(
            "rewards: a function gets the whole batch in one call, so 'concurrency' needs per_answer = true"
        )


def reward_names(settings: Sequence[RewardSettings]) -> list[str]:
    """Return the name under which each reward is logged. A name that is taken gets a number."""
    names: list[str] = []
    for reward in settings:
        use, copy = reward.use, 1
        name = base = reward.name or (use.rpartition(":")[2] if isinstance(use, str) else callable_name(use))
        while name in names:
            copy += 1
            name = f"{base}_{copy}"
        names.append(name)
    return names


def build_rewards(
    settings: Sequence[RewardSettings],
    tables: Sequence[Rows],
    columns: Sequence[str],
    max_tokens: int,
    importer: Importer | None = None,
    load_model: Callable[[str], SequenceScorer] | None = None,
) -> dict[str, Reward]:
    """Build the rewards by name, and check that the gold values in `tables` suit them."""
    rewards: dict[str, Reward] = {}
    importer = importer or Importer()
    for name, reward in zip(reward_names(settings), settings, strict=True):
        check_reward(reward)
        if not isinstance(use := reward.use, str):
            rewards[name] = FunctionReward(use, name, columns, reward)
        elif ".py:" in use:
            rewards[name] = FunctionReward(importer.find(use), name, columns, reward)
        else:
            make, _ = BUILT_IN[use]
            rewards[name] = make(RewardSetup(reward, name, tables, max_tokens, load_model))
        built = rewards[name]
        built.weight, built.on_failure, built.max_outage = reward.weight, reward.on_failure, reward.max_outage
    return rewards
