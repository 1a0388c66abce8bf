"""The keys of [sampling]."""

from typing import Annotated

from pydantic import Field

from grouptune.core.fields import Code, Count, Multiple, NonNegative, Positive, Section, Text


class SamplingSettings(Section):
    """How the model writes answers, in training and in evaluation."""

    group_size: Multiple = 8
    """The number of answers to each prompt. GRPO and RLOO need at least 2."""
    even_draws: bool = True
    """Spread a group's training answers evenly over the model's distribution, so that fewer repeat and fewer groups
    tie. Each answer is still an exact sample."""
    max_tokens: Count = 256
    """The longest answer, or turn of a conversation. An answer also ends where the model's context does."""
    temperature: Positive = 1.0
    """Divides the logits, for the sampler and the scorer alike."""
    top_k: Annotated[int, Field(ge=0)] = 0
    """Draw from only this many of the likeliest tokens; 0 means all. Like `top_p` and `min_p`, which are applied after
    it, it changes what is drawn but not the recorded log-probs."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Draw from only the likeliest tokens whose probabilities add up to this."""
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    """Leave out tokens whose probability is below this share of the likeliest token's."""
    repetition_penalty: Positive = 1.0
    """Above 1, makes tokens that are already in the text less likely to be drawn, as in transformers."""
    stop: list[Text] = []
    """Strings that end an answer, and stay in it. The model's stop tokens always end one, and nothing else in its
    `generation_config` is used."""
    eval_temperature: NonNegative = 0.0
    """The temperature in evaluation. 0 takes the likeliest token."""
    eval_group_size: Multiple = 1
    """The number of answers to each held-out prompt."""
    batch_size: Count = 128
    """The most answers that are written at a time. It bounds the KV cache, and does not change the samples."""
    max_staleness: Annotated[int, Field(ge=0, le=1000)] = 0
    """For slow environments, tools and agents: the steps for which an episode may go on while other groups are trained.
    At 0, a step waits for all its episodes."""
    rollout: Code | None = None
    """Your own function that writes the answers, as `file.py:function`, in place of the built-in sampling."""
