"""Reads the router logits of a mixture of experts, for the load-balancing loss."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from grouptune.core.errors import InputError
from grouptune.models.patches.install import Stage, patched, wrapping


def balancing_coefficient(config: PreTrainedConfig, asked: float | None) -> float:
    """Return the weight of the load-balancing loss: the one asked for, or else the model config's, or else 0."""
    text = config.get_text_config()
    if hasattr(text, "output_router_logits"):
        return (getattr(text, "router_aux_loss_coef", None) or 0.0) if asked is None else asked
    if asked:
        raise InputError(f"router_aux_loss_coef is {asked}, but {text.model_type} is not a mixture of experts")
    return 0.0


def experts_per_token(model: PreTrainedModel) -> int | None:
    owners = model, model.config.get_text_config()
    return next(filter(None, (getattr(owner, "num_experts_per_tok", None) for owner in owners)), None)


@contextmanager
def recorded_router_logits(model: PreTrainedModel) -> Iterator[list[Tensor]]:
    """Yield a list that the block's first forward pass fills with each router's logits, [positions, experts]."""
    recorded: list[Tensor] = []

    def record(forward: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
        if recorded:
            return forward(*inputs, **options)
        outputs = forward(*inputs, **options | {"output_router_logits": True})
        recorded.extend(logits.flatten(0, -2) for logits in getattr(outputs, "router_logits", None) or ())
        return outputs

    with patched([wrapping(Stage.ROUTERS, model.get_decoder(), "forward", record)]):
        yield recorded
