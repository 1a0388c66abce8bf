"""Post-train Hugging Face models with SFT, preferences, distillation and GRPO, computing each distinct token once.

The public interface is the names in `__all__`, here and in `grouptune.trl` and `grouptune.envs`. The rest is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from grouptune.core.errors import InputError, TrainingError
from grouptune.export import export  # at once, or importing that package later would hide the function

if TYPE_CHECKING:
    from grouptune.loops.engine import Engine
    from grouptune.loops.episodes import TextEpisode
    from grouptune.training.api import check, compare, evaluate, generate, train

__all__ = [
    "Engine",
    "InputError",
    "TextEpisode",
    "TrainingError",
    "check",
    "compare",
    "evaluate",
    "export",
    "generate",
    "train",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'grouptune' has no attribute {name!r}")
    # torch takes seconds to import, and --help should not
    return getattr(import_module("grouptune.loops.engine" if name[0].isupper() else "grouptune.training.api"), name)
