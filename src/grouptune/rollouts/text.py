"""Build what a model needs to work with text: its codec, the rules that end an answer, and an answer's text."""

from collections.abc import Mapping, Sequence
from typing import Any

from grouptune.core.episodes import Episode, Stop
from grouptune.data.chat.codec import Codec
from grouptune.data.images.placeholders import ImageCodec
from grouptune.engine.sampling.completions import StopRules
from grouptune.models.loading.pretrained import ModelInfo


def codec_for(info: ModelInfo, template_kwargs: Mapping[str, Any], grid: int | None) -> Codec:
    """Make the codec that turns text, chats and images into a model's token ids."""
    images: ImageCodec | str = info.why_no_processor or f"the way in which {info.family} marks an image is not known"
    if info.processor and info.placeholders and getattr(info.processor, "image_token", None):
        images = ImageCodec(info.processor, info.placeholders[0], info.family, grid)
    return Codec(info.tokenizer, info.stop_ids, template_kwargs, info.embedded, images, info.context_length)


def stop_rules(codec: Codec, stop: Sequence[str]) -> StopRules:
    """Make the rules that end an answer at the end of the model's turn, or at one of the strings in `stop`."""
    return StopRules(codec.stop_ids, [*stop, *codec.stop_strings], codec.decode)


def answer_text(codec: Codec, rules: StopRules, turn: Episode) -> str:
    """Decode a sampled answer, without the marks that end a turn and without anything after a stop string."""
    text = codec.decode(turn.loss_tokens)
    if turn.stop is Stop.STRING:  # the last token may run on past the string
        stops = [stop for stop in rules.strings if stop in text]
        text = text[: min((text.index(stop) + len(stop) for stop in stops), default=None)]
        for turn_end in codec.stop_strings:
            text = text.removesuffix(turn_end)
    return text.removesuffix(codec.turn_ends.before_stop)
