"""Which of a run's models is exported, evaluated or asked."""

from pathlib import Path

from grouptune.runs.checkpoints import FINAL_FOLDER, final_model, latest_checkpoint


def newest_model(run: Path) -> str | None:
    """The folder of a run's final model or of its latest checkpoint, whichever has taken more steps."""
    saved = [model for model in (final_model(run / FINAL_FOLDER), latest_checkpoint(run)) if model]
    return str(max(saved, key=lambda model: model.step).path) if saved else None
