"""A recipe's [[rewards]] -> named rewards."""

from collections.abc import Iterable, Sequence

from grouptune.episodes import Row
from grouptune.errors import InputError, suggestion
from grouptune.recipe.settings import BUILT_IN_REWARD_KEYS, RewardSettings, callable_name
from grouptune.rewards.boxes import DetectionReward, IouReward
from grouptune.rewards.format import FormatReward
from grouptune.rewards.functions import FunctionReward
from grouptune.rewards.label import LabelReward
from grouptune.rewards.length import LengthReward
from grouptune.rewards.maths import MathReward
from grouptune.rewards.protocol import Reward
from grouptune.usercode import Importer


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
        elif use == "format":
            rewards[name] = FormatReward(reward.tags)
        elif use == "label":
            column = reward.column or "label"
            labels = (row.get(column) for table in tables for row in table)
            rewards[name] = LabelReward(column, labels, reward.tag, reward.exact)
        elif use == "math":
            rewards[name] = MathReward(name, reward.column or "answer", reward.tag, reward.timeout)
        elif use == "iou":
            rewards[name] = IouReward(reward.tag)
        elif use == "detection":
            rewards[name] = DetectionReward(reward.tag, reward.threshold, reward.count_cost)
        elif use == "length":
            rewards[name] = LengthReward(reward.free_tokens, max_tokens)
        else:
            raise InputError(
                f"{use!r} is not a built-in reward. {suggestion(use, BUILT_IN_REWARD_KEYS)} "
                'Name a function of your own as "file.py:function".'
            )
    return rewards
