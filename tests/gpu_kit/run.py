"""Runs the GPU tests, then the benchmark, and writes each result to one JSON file as it comes.

It needs no network, pip or make, and installs nothing. docs/gpu.md says what the machine must have.
"""

import argparse
import json
import os
import resource
import signal
import sys
import tempfile
import zipfile
from collections import Counter
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from gpu_kit.jobs import run_stage
from gpu_kit.plan import CARD_S, FEATURES, MODELS, ROOT, STAGE_S, TESTS, WHEELS

PYTHON = sys.executable
THREADS = 2  # of each test job


class Report:
    """The JSON file. It keeps the other stages of an earlier run on the same kind of card."""

    def __init__(self, path, emulated, card):
        self._path = path
        self.content = {"emulated": emulated, "card": card, "stages": {}}
        earlier = json.loads(path.read_text()) if path.exists() else {}
        if (earlier.get("emulated"), earlier.get("card")) == (emulated, card):
            self.content = earlier
        self._printed = set()

    def save(self, stage, started, jobs):
        self.content["stages"][stage] = {"started": started, "jobs": jobs}
        draft = self._path.with_name(f"{self._path.name}.part")
        draft.write_text(json.dumps(self.content, indent=1))
        draft.replace(self._path)
        for name, job in jobs.items():
            if "s" in job and name not in self._printed:
                self._printed.add(name)
                print(f"{stage}: {name}: {summary(job)}", flush=True)

    def passed(self, stages):
        jobs = (job for stage in stages for job in self.content["stages"][stage]["jobs"].values())
        return all(job["status"] == "passed" for job in jobs)


def summary(job):
    counts = Counter(result.get("outcome", "rows") for result in job["results"])
    notes = [f"{count} {outcome}" for outcome, count in counts.items()]
    if job.get("running"):
        notes.append(f"stopped in {job['running']}")
    return ", ".join([f"{job['status']} after {job['s']:.0f} s", *notes])


def prepare(site, emulate):
    """Put the carried wheels and this tree ahead of what the machine has."""
    for wheel in WHEELS.glob("*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(site)
    (site / "prefixserve").symlink_to(ROOT)
    os.environ.update(
        PYTHONPATH=os.pathsep.join(map(str, (site, ROOT / "tests"))),
        PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",
        PREFIXSERVE_TEST_GPU="emulated" if emulate else "1",
        HF_HUB_OFFLINE="1",
    )
    os.environ.setdefault("OMP_NUM_THREADS", str(THREADS))
    os.chdir(ROOT)


def emulate_flag(emulate):
    return ["--emulate"] if emulate else []


def look_at_card(emulate):
    """Return what `gpu_kit.card` reports of the GPU, with an `error` if it fails."""
    jobs = {}
    command = [PYTHON, "-P", "-m", "gpu_kit.card", *emulate_flag(emulate)]
    run_stage({"card": command}, CARD_S, 1, jobs.update)
    job = jobs["card"]
    card = {
        key: job[key] for key in job if key not in ("status", "results", "exit_code", "s", "log")
    }
    return card if job["status"] == "passed" else card | {"error": job["log"][-500:]}


def commands(stage, emulate):
    """Return {name: command} for the jobs of a stage."""
    if stage == "benchmark":
        scripts = ("steps.py", "--models", MODELS), ("features.py", "--parts", FEATURES)
        return {
            name: [PYTHON, f"tests/bench/gpu/{script}", option, name, *emulate_flag(emulate)]
            for script, option, names in scripts
            for name in names
        }
    # -P keeps the tree's own `kernels` folder from hiding the package that transformers imports.
    pytest = [PYTHON, "-P", "-m", "pytest", "-p", "gpu_kit.events", "-q", "--tb=short"]
    if emulate:
        pytest.append("--one-case")
    return {path: [*pytest, path] for path in TESTS[stage]}


def run_stages(stages, report):
    """Run {name: (commands, seconds, concurrency)}, and return whether every job passed."""
    for name, stage in stages.items():
        started = datetime.now(UTC).isoformat(timespec="seconds")
        run_stage(*stage, partial(report.save, name, started))
    return report.passed(stages)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stages", nargs="+", choices=STAGE_S, default=list(STAGE_S))
    parser.add_argument("--only", default="", help="run the jobs whose name contains this")
    parser.add_argument("--output", type=Path, default=ROOT / "gpu-results.json")
    parser.add_argument("--emulate", action="store_true", help="rehearse, with no card")
    arguments = parser.parse_args()
    emulate = arguments.emulate
    output = arguments.output.resolve()

    stages = {}
    concurrency = max(1, len(os.sched_getaffinity(0)) // THREADS)
    for stage in arguments.stages:
        jobs = {
            name: job for name, job in commands(stage, emulate).items() if arguments.only in name
        }
        if jobs:
            stages[stage] = (jobs, STAGE_S[stage], 1 if stage == "benchmark" else concurrency)
    if not stages:
        parser.error(f"--only is {arguments.only!r}, which is in no name in tests/gpu_kit/plan.py")

    output.parent.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with tempfile.TemporaryDirectory() as site:
        prepare(Path(site), emulate)
        card = look_at_card(emulate)
        print(json.dumps(card), flush=True)
        passed = run_stages(stages, Report(output, emulate, card))
    print(
        f"{'All jobs passed' if passed else 'Some jobs did NOT pass'}. The results are in {output}"
    )
    sys.exit(not passed)


if __name__ == "__main__":
    main()
