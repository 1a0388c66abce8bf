"""GoEmotions (Demszky et al., 2020, CC BY 4.0), with its 27 emotions grouped into Ekman's six, and `neutral`."""

import datasets

GROUPS = {
    "anger": "anger annoyance disapproval",
    "disgust": "disgust",
    "fear": "fear nervousness",
    "joy": "admiration amusement approval caring desire excitement gratitude joy love optimism pride relief",
    "neutral": "neutral",
    "sadness": "disappointment embarrassment grief remorse sadness",
    "surprise": "confusion curiosity realization surprise",
}
GROUP_OF = {emotion: group for group, emotions in GROUPS.items() for emotion in emotions.split()}


def train() -> list[dict[str, str]]:
    return comments("train")


def validation() -> list[dict[str, str]]:
    return comments("validation")


def test() -> list[dict[str, str]]:
    return comments("test")


def comments(split: str) -> list[dict[str, str]]:
    """The comments of a split whose emotions all fall in one group."""
    table = datasets.load_dataset("google-research-datasets/go_emotions", "simplified", split=split)
    emotions, rows = table.features["labels"].feature.names, []
    for row in table:
        if len(groups := {GROUP_OF[emotions[number]] for number in row["labels"]}) == 1:
            rows.append({"text": row["text"].strip(), "label": groups.pop()})
    return rows
