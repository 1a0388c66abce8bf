"""Call a user's own policy loss or advantages, and check what they return."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from grouptune.core.errors import InputError, first_line
from grouptune.core.fields import callable_name
from grouptune.methods.grpo.losses import Tokens
from grouptune.methods.grpo.settings import ObjectiveSettings
from grouptune.usercode.calling import Importer

LOGPROBS = ("logprobs", "old_logprobs", "sampler_logprobs", "reference_logprobs")


class _UserFunction:
    """Wraps a user's function from a recipe, and passes it only the arguments that its signature names."""

    def __init__(self, key: str, source: str | Callable[..., Any], offered: Collection[str], importer: Importer):
        self._function = importer.find(source) if isinstance(source, str) else source
        self._name = f"{key}: {callable_name(self._function)}"
        parameters = inspect.signature(self._function).parameters.values()
        named = [each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
        if unknown := [each.name for each in named if each.name not in offered and each.default is each.empty]:
            raise InputError(f"{self._name} has the parameter {unknown[0]!r}, but can take only {', '.join(offered)}")
        self.parameters = [each.name for each in named if each.name in offered]

    def _call(self, **offered: Any) -> Any:
        try:
            return self._function(**{name: offered[name] for name in self.parameters})
        except torch.OutOfMemoryError:  # the engine tries again with a smaller micro-batch
            raise
        except Exception as error:
            raise InputError(f"{self._name} raised {type(error).__name__}: {first_line(error)}") from error

    def _require_shape(self, result: Any, shape: torch.Size, meaning: str) -> None:
        if not isinstance(result, Tensor) or result.shape != shape:
            found = f"the shape {list(result.shape)}" if isinstance(result, Tensor) else f"a {type(result).__name__}"
            raise InputError(f"{self._name} must return a tensor of shape {list(shape)}, {meaning}. It gave {found}")


class CustomLoss(_UserFunction):
    """Compute a policy loss by calling the user's function once for each answer, so micro-batches cannot matter."""

    def __init__(self, source: str | Callable[..., Any], importer: Importer) -> None:
        super().__init__("objective.loss", source, (*LOGPROBS, "advantage"), importer)

    def __call__(self, tokens: Tokens, objective: ObjectiveSettings) -> Tensor:
        columns = {name: getattr(tokens, name).split(tokens.lengths) for name in LOGPROBS if name in self.parameters}
        losses = []
        for place, advantages in enumerate(tokens.advantages.split(list(tokens.lengths))):
            losses.append(self._call(advantage=advantages[0], **{name: own[place] for name, own in columns.items()}))
            self._require_shape(losses[-1], advantages.shape, "with a loss for each token of the answer")
        if tokens.logprobs.requires_grad and not any(each.requires_grad for each in losses):
            raise InputError(f"{self._name} returned losses without a gradient. Compute them from `logprobs`")
        return torch.cat(losses)


class CustomAdvantages(_UserFunction):
    """Compute a step's advantages by calling the user's function on the rewards of all its groups."""

    def __init__(self, source: str | Callable[..., Any], importer: Importer) -> None:
        if isinstance(source, str) and ".py:" not in source:
            raise InputError(f"objective.advantages: give a function as file.py:function, not {source!r}")
        super().__init__("objective.advantages", source, ("rewards", "rewards_by_name", "lengths"), importer)

    def __call__(self, rewards: Tensor, rewards_by_name: Mapping[str, Tensor], lengths: Tensor) -> Tensor:
        result = self._call(rewards=rewards.clone(), rewards_by_name=rewards_by_name, lengths=lengths)
        self._require_shape(result, rewards.shape, "with an advantage for each answer of each group")
        advantages: Tensor = result.detach().cpu().double().masked_fill(rewards.isnan(), 0.0)
        if broken := (~advantages.isfinite()).any(-1).nonzero().flatten().tolist():
            raise InputError(
                f"{self._name} gave NaN or infinity for a group with the rewards {rewards[broken[0]].tolist()}. "
                "Equal rewards have a spread of 0, and NaN marks an unscored answer"
            )
        return advantages
