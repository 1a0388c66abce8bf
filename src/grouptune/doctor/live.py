"""Diagnose a log while the run is still writing it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from grouptune.doctor.advice import excludes, explains
from grouptune.doctor.diagnose import diagnose
from grouptune.doctor.findings import Finding
from grouptune.doctor.log import Dialect, RunLog
from grouptune.doctor.settings import UNKNOWN, KnownSettings
from grouptune.doctor.statistics import AMPLE_STEPS

# A check reads the whole log. Checking when it has grown by a fixed share keeps the total cost linear.
GROWTH_BETWEEN_CHECKS = 1.04

# These say that something has not happened, which early in a run means little.
ABSENCES = {"reward_flat", "loss_flat", "proxy_wins", "kl_dominates"}
# Among many checks, some see a trend by chance. These must hold at every check while the run grows by a share.
TRENDS = ABSENCES | {"saturated", "length_drift", "gradient_growth", "overfitting"}
GROWTH_TO_CONFIRM = 1.2


class Watch:
    """Diagnoses a growing log from time to time, and reports each finding once, when it is confirmed.

    `confirmed` lists the codes so far, with those of the effects that were not reported by themselves.
    """

    def __init__(self, dialect: Dialect = "trl", settings: KnownSettings = UNKNOWN) -> None:
        self._dialect, self._settings = dialect, settings
        self._next_check = 0.0  # in rows
        self._seen_since: dict[str, int] = {}
        self._reported: set[str] = set()
        self._advised: dict[str, str] = {}  # each action that still stands, with the code that gave it
        self._wrecks: list[Finding] = []
        self.confirmed: list[str] = []

    def new_findings(self, state: Mapping[str, Any]) -> list[Finding]:
        """Return the findings that no earlier call returned. Call this with `vars(trainer_state)` after each row.

        Those of severity "info" are left to the final diagnosis, except `saturated`, which is a reason to stop.
        """
        rows = len(state["log_history"])
        is_over = 0 < state.get("max_steps", 0) <= state.get("global_step", 0)
        if rows < self._next_check and not is_over:
            return []
        self._next_check = int(rows * GROWTH_BETWEEN_CHECKS)
        log = RunLog.from_state(state, "the run", self._dialect, self._settings)
        causes = list(filter(_is_worth_telling, diagnose(log).findings))
        current = [*causes, *(effect for cause in causes for effect in cause.effects if _is_worth_telling(effect))]
        self._seen_since = {found.key: self._seen_since.get(found.key, log.steps) for found in current}
        confirmed = {found.key: found.code for found in current if is_over or self._is_confirmed(found, log)}
        self.confirmed += [code for code in dict.fromkeys(confirmed.values()) if code not in self.confirmed]
        new = [found for found in causes if found.key in confirmed and found.key not in self._reported]
        # A run that has diverged stays damaged, even at a check that does not see it among the later noise.
        wrecks = [replace(wreck, steps=(wreck.steps[0], log.steps)) for wreck in self._wrecks]
        new = [found for found in new if not any(explains(wreck, found) for wreck in wrecks)]
        self._wrecks += [found for found in new if found.code == "divergence" and found.severity == "error"]
        self._reported.update(found.key for found in new)
        return [self._replacing_older_advice(found, causes) for found in new]

    def _replacing_older_advice(self, finding: Finding, current: list[Finding]) -> Finding:
        """Take back the advice that was given on a shorter log, if this finding excludes it."""
        still_given = {action for found in current for action in found.actions}
        outdated = [action for action in self._advised if action not in still_given and excludes(finding, action)]
        codes = dict.fromkeys(self._advised.pop(action) for action in outdated)
        self._advised |= dict.fromkeys(finding.actions, finding.code)
        if not codes:
            return finding
        retraction = f"Do this in place of what was advised for {' and '.join(codes)}."
        return replace(finding, actions=finding.actions | {"retract_advice": retraction})

    def _is_confirmed(self, finding: Finding, log: RunLog) -> bool:
        if finding.code in ABSENCES and log.steps < max(AMPLE_STEPS, log.planned_steps / 2):
            return False
        return finding.code not in TRENDS or log.steps >= GROWTH_TO_CONFIRM * self._seen_since[finding.key]


def _is_worth_telling(finding: Finding) -> bool:
    return finding.is_at_least("warning") or finding.code == "saturated"
