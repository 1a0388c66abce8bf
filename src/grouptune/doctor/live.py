"""The same diagnoses on a log that is still growing."""

from collections.abc import Mapping
from typing import Any

from grouptune.doctor.diagnose import diagnose
from grouptune.doctor.findings import Finding
from grouptune.doctor.progress import AMPLE_STEPS
from grouptune.runlog.reading import NO_SETTINGS, Dialect, RunLog

# A look reads the whole log. Looking when it has grown by a fixed share keeps the total cost linear.
GROWTH_BETWEEN_LOOKS = 1.04

# Among many looks, some see a trend by chance. These must hold at every look while the run grows by a share.
TRENDS = {
    "reward_flat",
    "loss_flat",
    "proxy_wins",
    "kl_dominates",
    "saturated",
    "length_drift",
    "gradient_growth",
    "overfitting",
}
GROWTH_TO_CONFIRM = 1.2
# These say that something has not happened, which early in a run means little.
ABSENCES = {"reward_flat", "loss_flat", "proxy_wins", "kl_dominates"}


class Watch:
    def __init__(self, dialect: Dialect | None = None, settings: Mapping[str, Any] = NO_SETTINGS) -> None:
        self._dialect, self._settings = dialect, settings
        self._next_look = 0.0  # in rows
        self._seen_since: dict[str, int] = {}
        self._told: set[str] = set()

    def new_findings(self, state: Mapping[str, Any]) -> list[Finding]:
        """Call with `vars(trainer_state)` after each logged row. Returns each code once at most.

        Notes are left to the final diagnosis, except `saturated`, which is a reason to stop.
        """
        rows = len(state["log_history"])
        is_over = 0 < state.get("max_steps", 0) <= state.get("global_step", 0)
        if rows < self._next_look and not is_over:
            return []
        self._next_look = int(rows * GROWTH_BETWEEN_LOOKS)
        log = RunLog.from_state(state, "the run", self._dialect, self._settings)
        current = [found for found in diagnose(log).findings if found.severity != "info" or found.code == "saturated"]
        self._seen_since = {found.code: self._seen_since.get(found.code, log.steps) for found in current}
        new = [found for found in current if found.code not in self._told and (is_over or self._is_sure(found, log))]
        self._told.update(found.code for found in new)
        return new

    def _is_sure(self, finding: Finding, log: RunLog) -> bool:
        if finding.code in ABSENCES and log.steps < max(AMPLE_STEPS, log.planned_steps / 2):
            return False
        return finding.code not in TRENDS or log.steps >= GROWTH_TO_CONFIRM * self._seen_since[finding.code]
