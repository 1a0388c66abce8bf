"""Join what the doctor has found in each task of a mixture into one list for the run."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from grouptune.doctor.advice import ranked
from grouptune.doctor.findings import Finding
from grouptune.doctor.log import RunLog


def of_mixture(log: RunLog, by_task: Mapping[str, Sequence[Finding]]) -> list[Finding]:
    """Give each finding its task's name. One that rests only on the whole run's metrics is told once, without one."""
    counts = Counter((found.case, found.evidence) for own in by_task.values() for found in own)
    joined: dict[str, Finding] = {}
    for task, own in by_task.items():
        for found in own:
            metrics = tuple(log.name_of(task, metric) for metric in found.metrics)
            if metrics != found.metrics or counts[found.case, found.evidence] < len(by_task):
                effects = tuple(replace(effect, task=task) for effect in found.effects)
                found = replace(found, task=task, title=f"Task {task}: {found.title}", metrics=metrics, effects=effects)
            joined.setdefault(found.key, found)
    return ranked(joined.values())
