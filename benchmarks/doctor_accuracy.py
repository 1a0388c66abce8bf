"""Measure how often the doctor finds planted faults and warns of healthy runs. See docs/reference/findings.md."""

import argparse
import sys
from collections import Counter
from pathlib import Path

from grouptune.doctor.diagnose import diagnose
from grouptune.doctor.live import Watch
from grouptune.doctor.log import RunLog

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from simulated import FAULTS, HEALTHY, rescaled, simulate


def findings(state):
    return {found.code: found.severity for found in diagnose(RunLog.from_state(state, "simulated")).findings}


def live_warnings(state):
    watch, rows, codes = Watch(), [], []
    for row in state["log_history"]:
        rows.append(row)
        codes += watch.new_findings({**state, "log_history": rows, "global_step": row["step"]})
    return [found.code for found in codes if found.severity != "info"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=20_000, help="the rules were developed on lower seeds")
    parser.add_argument("--runs", type=int, default=200, help="of each fault; five times as many healthy ones")
    parser.add_argument("--live-runs", type=int, default=100)
    options = parser.parse_args()

    def runs(case, count):
        return (simulate(case, options.first_seed + number) for number in range(count))

    print(f"{'fault':20} found  as a warning or error  found under 100 steps")
    compared = changed = 0
    for case in FAULTS:
        results = []
        for number, state in enumerate(runs(case, options.runs)):
            found = findings(state)
            results.append((found.get(case.partition("/")[0]), state["global_step"]))
            if number < 20 and "reward" in state["log_history"][-1]:
                shifted = findings(rescaled(state, offset=-7.5))
                compared += 1
                changed += (
                    findings(rescaled(state, 1e-3)) != found
                    or findings(rescaled(state, 250)) != found
                    or ({**shifted, "dead_reward": None} != {**found, "dead_reward": None})
                )
        short = [severity for severity, steps in results if steps < 100]
        print(
            f"{case:20} {sum(bool(severity) for severity, _ in results) / len(results):6.1%}"
            f" {sum(severity in ('warning', 'error') for severity, _ in results) / len(results):12.1%}"
            f" {sum(map(bool, short)) / max(1, len(short)):22.1%}"
        )
    print(f"Scaling or shifting the rewards changed the findings of {changed} of {compared} runs.")
    for case in HEALTHY:
        afterwards = [
            [code for code, severity in findings(state).items() if severity != "info"]
            for state in runs(case, 5 * options.runs)
        ]
        for when, alarms in (
            ("afterwards", afterwards),
            ("live", list(map(live_warnings, runs(case, options.live_runs)))),
        ):
            codes = dict(Counter(code for codes in alarms for code in codes))
            print(f"{case:20} {when:10} {sum(map(bool, alarms))} of {len(alarms)} warned {codes}")


if __name__ == "__main__":
    main()
