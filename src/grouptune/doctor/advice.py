"""Turn what the checks found into one account: causes without their effects, and advice that does not conflict.

The checks know nothing of each other. How their findings relate is declared in findings.toml.
"""

from collections.abc import Iterable
from dataclasses import replace

from grouptune.doctor.findings import CATALOGUE, SEVERITIES, Finding

RANKS = {case: rank for rank, case in enumerate(CATALOGUE)}
ONSET_ERROR = 0.2  # of the step at which a finding is said to begin


def reconcile(found: Iterable[Finding], first_step: int = 1) -> list[Finding]:
    """Return the root causes, the most severe first, each without the advice that those before it exclude.

    `first_step` is that of the log's first training row.
    """
    roots: list[Finding] = []
    # Notes come last, so that none hides a problem.
    for finding in sorted(found, key=lambda finding: (finding.severity == "info", RANKS[finding.case])):
        places = (
            place
            for place, root in enumerate(roots)
            if any(explains(cause, finding, first_step) for cause in (root, *root.effects))
        )
        place = next(places, None)
        if place is None:
            roots.append(finding)
        else:
            roots[place] = replace(roots[place], effects=(*roots[place].effects, finding))
    return ranked(map(_with_effects_told, roots))


def ranked(roots: Iterable[Finding]) -> list[Finding]:
    """Return findings with the most severe first, each without the advice that those before it exclude."""
    told: list[Finding] = []
    for root in sorted(roots, key=lambda root: (-SEVERITIES.index(root.severity), RANKS[root.case])):
        helpful = {
            action: text for action, text in root.actions.items() if not any(excludes(other, action) for other in told)
        }
        told.append(replace(root, actions=helpful))
    return told


def excludes(finding: Finding, action: str) -> bool:
    """Return whether an action contradicts a finding's advice, or cannot help while the finding holds."""
    if action in finding.actions:
        return False
    if any(_subject(own) == _subject(action) for own in finding.actions):
        return True
    # A rare fault leaves other advice as good as it was. More steps help no run that has a problem.
    return finding.is_at_least("warning") and action in ("raise_steps", *CATALOGUE[finding.case].get("rules_out", ()))


def _subject(action: str) -> str:
    return action.partition("_")[2]


def explains(cause: Finding, effect: Finding, first_step: int = 1) -> bool:
    """Return whether one finding follows from another."""
    declared, (first, last), onset = CATALOGUE[cause.case], cause.steps, effect.steps[0]
    began_meanwhile = onset > first_step and (1 - ONSET_ERROR) * first - 2 <= onset <= (1 + ONSET_ERROR) * last
    return effect.code in [*declared.get("explains", ()), *(declared.get("leads_to", ()) if began_meanwhile else ())]


def _with_effects_told(root: Finding) -> Finding:
    """Name a cause's effects in its text, and make it as severe as the worst of them."""
    problems = [effect for effect in root.effects if effect.is_at_least("warning")]
    if not problems:
        return root
    titles = "; ".join(effect.title[0].lower() + effect.title[1:] for effect in problems)
    severity = max((finding.severity for finding in (root, *problems)), key=SEVERITIES.index)
    return replace(root, severity=severity, cause=f"{root.cause} This also explains: {titles}.")
