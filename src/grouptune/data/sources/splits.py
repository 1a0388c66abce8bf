"""Which of a file's named parts, such as a workbook's sheets, may stand in for a split that the file lacks."""

import re

DEFAULT_SPLITS = ("train", "test")
TRAINING_NAMES = {"train", "training"}
HELD_OUT_NAMES = {"test", "testing", "validation", "valid", "val", "dev", "eval", "evaluation", "holdout"}


def names_a_split(name: str) -> bool:
    return bool(_words(name) & (TRAINING_NAMES | HELD_OUT_NAMES))


def may_stand_in(name: str, split: str) -> bool:
    """A split that the user chose must exist, and training and held-out rows never stand in for each other."""
    return split in DEFAULT_SPLITS and not _words(name) & (HELD_OUT_NAMES if split == "train" else TRAINING_NAMES)


def _words(name: str) -> set[str]:
    return set(re.findall("[a-z]+", name.casefold()))
