"""A recipe's [[rewards]] -> named rewards."""

import importlib
import pkgutil
from collections.abc import Iterable, Sequence
from pathlib import Path

from grouptune.episodes import Row
from grouptune.errors import InputError, suggestion
from grouptune.recipe.fields import callable_name
from grouptune.recipe.reward_settings import RewardSettings
from grouptune.rewards.functions import FunctionReward
from grouptune.rewards.protocol import BUILT_IN, Reward, Setup
from grouptune.usercode import Importer

for _module in pkgutil.iter_modules([str(Path(__file__).parent)]):
    if not _module.name.endswith("_worker"):  # those run in processes of their own
        importlib.import_module(f"{__package__}.{_module.name}")


def check_reward(reward: RewardSettings) -> None:
    use = reward.use
    if isinstance(use, str) and ".py:" not in use and use not in BUILT_IN:
        raise InputError(
            f"{use!r} is not a built-in reward. {suggestion(use, BUILT_IN)} "
            'Name a function of your own as "file.py:function".'
        )
    for key in sorted(reward.model_fields_set):
        owners = sorted(owner for owner, (_, keys) in BUILT_IN.items() if key in keys)
        if owners and use not in owners:
            raise InputError(f"rewards: {key!r} is a key of the built-in reward {' and '.join(map(repr, owners))} only")


def build_rewards(
    settings: Sequence[RewardSettings],
    tables: Sequence[Iterable[Row]],
    columns: Sequence[str],
    max_tokens: int,
    importer: Importer | None = None,
) -> dict[str, Reward]:
    rewards: dict[str, Reward] = {}
    importer = importer or Importer()
    for reward in settings:
        check_reward(reward)
        use = reward.use
        name = base = reward.name or (use.rpartition(":")[2] if isinstance(use, str) else callable_name(use))
        copy = 1
        while name in rewards:
            copy += 1
            name = f"{base}_{copy}"

        if not isinstance(use, str):
            rewards[name] = FunctionReward(use, name, columns)
        elif ".py:" in use:
            rewards[name] = FunctionReward(importer.find(use), name, columns)
        else:
            make, _ = BUILT_IN[use]
            rewards[name] = make(Setup(reward, name, tables, max_tokens))
    return rewards
