"""Turn sampled groups into the records that a run saves and its report shows."""

import base64
import io
import json
import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from grouptune.core.boxes import Box, rescale
from grouptune.core.episodes import Answer, Conversation, Image, Prompt, is_missing
from grouptune.core.errors import first_line
from grouptune.core.files import to_json
from grouptune.core.samples import SHOWN_GROUPS, SavedAnswer, SavedGroup, content_text, shortened
from grouptune.data.chat.messages import images_in
from grouptune.rewards.builtin.boxes import DetectionReward, IouReward, predicted_boxes
from grouptune.rewards.functions import FunctionReward
from grouptune.rewards.protocol import Reward

LONGEST_SIDE = 256
MOST_LATER_IMAGES = 32  # different ones that are saved of a group's conversations
GOLD_NAME = re.compile(
    r"^(gold|expected|correct)(_|$)|(^|_)(answer|solution|label|target|truth|reference|completion)s?$", re.IGNORECASE
)


def saved_groups(
    rows: Sequence[int], answers: Sequence[Answer], rewards: Mapping[str, Reward], logged: Mapping[str, Sequence[Any]]
) -> list[SavedGroup]:
    """Return the record of each row's group, with its scores still NaN. `logged` has the rewards' extra columns."""
    extra = {name: values for name, values in logged.items() if len(values) == len(answers)}
    tag = next((own.settings.tag for own in rewards.values() if isinstance(own, IouReward | DetectionReward)), "answer")

    def saved(index: int, image_places: Mapping[Image, int]) -> SavedAnswer:
        answer = answers[index]
        return SavedAnswer(
            answer.text,
            len(answer.episode.loss_positions),
            answer.episode.stop.value,
            math.nan,
            dict.fromkeys(rewards, math.nan),
            {name: values[index] for name, values in extra.items()},
            [] if answer.prompt.boxes is None else fractions(predicted_boxes(answer, tag), answer.prompt.images[0]),
            _messages(answer.conversation, image_places) if answer.conversation else [],
            {k: v for k, v in answer.conversation.parts.items() if k not in rewards} if answer.conversation else {},
        )

    groups, size = [], len(answers) // len(rows)
    for number, row in enumerate(rows):
        span = range(number * size, (number + 1) * size)
        own = answers[span.start : span.stop]
        prompt = max((answer.prompt for answer in own), key=lambda prompt: bool(prompt.tokens))
        later = _later_images(own) if number < SHOWN_GROUPS else []
        images = [thumbnail(image) for image in (*prompt.images, *later)] if number < SHOWN_GROUPS else []
        places = {image: place for place, image in enumerate(later, len(prompt.images))}
        boxes = fractions(prompt.boxes, prompt.images[0]) if prompt.boxes else []
        gold, tools = gold_answer(prompt, rewards.values()), list(prompt.tools) if number < SHOWN_GROUPS else []
        groups.append(
            SavedGroup(row, prompt.content, [saved(index, places) for index in span], images, boxes, gold, tools)
        )
    return groups


def gold_answer(prompt: Prompt, rewards: Collection[Reward]) -> dict[str, str]:
    """Return the cells of a row that hold its gold answer, as text by column.

    These are the columns that built-in rewards read and those named like "answer". If there are none, they are the
    columns that the user's reward functions take.
    """
    functions = [reward for reward in rewards if isinstance(reward, FunctionReward)]
    compared = {column for reward in rewards if reward not in functions for column in reward.columns}
    columns = [column for column in prompt.row if column in compared]
    if prompt.boxes is None:  # beside gold boxes, a label only says what to look for
        columns += filter(GOLD_NAME.search, prompt.row)
        columns = columns or [column for reward in functions for column in reward.columns]
    values = {column: prompt.row.get(column) for column in columns}
    return {
        column: shortened(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str))
        for column, value in values.items()
        if isinstance(value, str | int | float | list | dict) and not is_missing(value)
    }


def _later_images(group: Sequence[Answer]) -> list[Image]:
    """Return the first few different pictures that a group's conversations showed after their prompt."""
    shown = (image for answer in group if answer.conversation for image in images_in(answer.conversation.messages))
    return list(dict.fromkeys(shown))[:MOST_LATER_IMAGES]


def _messages(conversation: Conversation, image_places: Mapping[Image, int]) -> list[dict[str, Any]]:
    """Return a conversation's messages as text. One with saved pictures has their places among its group's."""
    saved: list[dict[str, Any]] = []
    for place, message in enumerate(conversation.messages):
        if (kept := conversation.jumps.get(place)) is not None:
            start = f"It keeps the first {kept} of the earlier messages." if kept else "It keeps no earlier message."
            saved.append({"role": "branch", "content": f"The agent begins another branch. {start}", "reward": None})
        parts = [message.get("reasoning_content"), message.get("thinking"), content_text(message["content"] or "")]
        parts += [to_json(message["tool_calls"])] if message.get("tool_calls") else []
        content = "\n".join(str(part) for part in parts if part)
        saved.append({"role": message["role"], "content": content, "reward": conversation.rewards.get(place)})
        if images := [image_places[image] for image in images_in([message]) if image in image_places]:
            saved[-1]["images"] = images
    if error := conversation.error:
        saved.append({"role": "error", "content": f"{type(error).__name__}: {first_line(error)}", "reward": None})
    return saved


def thumbnail(image: Image) -> str:
    """Return a small JPEG of the picture, in base64."""
    photo, file = image.load(), io.BytesIO()
    photo.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    photo.info.clear()  # a comment or a colour profile would be carried over
    photo.save(file, "JPEG", quality=70)
    return base64.b64encode(file.getvalue()).decode()


def fractions(boxes: Sequence[Box], image: Image) -> list[list[float]]:
    """Convert boxes from pixels to fractions of the image's width and height."""
    return [[round(value, 4) for value in rescale(box, image.size, (1, 1))] for box in boxes]
