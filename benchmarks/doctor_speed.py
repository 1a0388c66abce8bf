"""Time `grouptune doctor`, start-up included, on the given logs and on long simulated ones."""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from simulated import simulate

REPEATS = 5


def cpu_seconds():
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def measure(label, *arguments):
    walls, cpus = [], []
    for _ in range(REPEATS):
        wall, cpu = time.perf_counter(), cpu_seconds()
        subprocess.run([sys.executable, "-m", "grouptune", "doctor", *arguments], check=True, capture_output=True)
        walls.append(time.perf_counter() - wall)
        cpus.append(cpu_seconds() - cpu)
    print(f"{label:32} {median(walls):6.2f} s wall {median(cpus):6.2f} s CPU")


def main():
    for path in sys.argv[1:]:
        measure(Path(path).name, path)
    with tempfile.TemporaryDirectory() as folder:
        log, page = Path(folder, "log.json"), Path(folder, "report.html")
        for rows in (10_000, 100_000):
            log.write_text(json.dumps(simulate("healthy/rl", 0, steps=rows, every=1), indent=2))
            measure(f"{rows:,} rows, with the report", log, "--html", page)
            print(f"  the log has {log.stat().st_size / 1e6:.1f} MB and its report {page.stat().st_size / 1e6:.2f} MB")


if __name__ == "__main__":
    main()
