"""The kit has to bring results back from a machine where anything may go wrong."""

import json
import sys
from contextlib import suppress

import psutil
import pytest
from packaging.utils import canonicalize_name

from gpu_kit import pack, plan
from gpu_kit.run import Report, run_stages

CARD = {"name": "H100"}


@pytest.fixture
def output(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(plan.ROOT / "tests"))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.chdir(tmp_path)
    return tmp_path / "results.json"


def script(code):
    return [sys.executable, "-Sc", f"import os, time; from gpu_kit.events import emit\n{code}"]


def run(output, commands, stage="first", card=CARD):
    passed = run_stages({stage: (commands, 60, 1)}, Report(output, False, card))
    return passed, json.loads(output.read_text())["stages"][stage]["jobs"]


def test_a_failure_a_crash_and_a_hang_stop_no_later_job_or_stage(output):
    hang = (
        "import subprocess; emit(child=subprocess.Popen(['sleep', '600']).pid)\n"
        "def stuck(): time.sleep(600)\n"
        "stuck()"
    )
    stages = {
        "first": ({"fails": script("1 / 0"), "crashes": script("os.kill(os.getpid(), 9)")}, 60, 2),
        "second": ({"hangs": script(hang), "follows": ["true"]}, 5, 1),
        "third": ({"passes": script("")}, 60, 1),
    }
    assert not run_stages(stages, Report(output, False, CARD))
    saved = json.loads(output.read_text())["stages"].values()
    jobs = {name: job for stage in saved for name, job in stage["jobs"].items()}
    statuses = [job["status"] for job in jobs.values()]
    assert statuses == ["failed", "crashed", "timed out", "passed", "passed"]
    assert "ZeroDivisionError" in jobs["fails"]["log"] and "in stuck" in jobs["hangs"]["log"]
    with suppress(psutil.NoSuchProcess):
        assert psutil.Process(jobs["hangs"]["child"]).status() == psutil.STATUS_ZOMBIE


def test_a_result_reaches_the_file_while_its_job_still_runs(output):
    waits = "emit(result={'s': 1234})\nwhile '1234' not in open('results.json').read(): pass"
    passed, jobs = run(output, {"waits": script(waits)})
    assert passed and jobs["waits"]["results"] == [{"s": 1234}]


def test_a_crash_keeps_the_earlier_tests_and_names_the_one_that_was_running(output):
    output.with_name("test_it.py").write_text(
        "import os\n"
        "def test_a(): pass\n"
        "def test_b(): assert 1 == 2\n"
        "def test_c(): os.kill(os.getpid(), 9)\n"
    )
    _, jobs = run(output, {"it": [sys.executable, "-m", "pytest", "-p", "gpu_kit.events"]})
    first, second = jobs["it"]["results"]
    assert (first["outcome"], second["outcome"]) == ("passed", "failed")
    assert "1 == 2" in second["why"] and jobs["it"]["running"] == "test_it.py::test_c"


def test_a_stage_run_alone_joins_only_the_results_of_the_same_card(output):
    for stage, card, kept in [("a", CARD, "a"), ("b", CARD, "ab"), ("c", {"name": "L4"}, "c")]:
        run(output, {"job": script("")}, stage, card)
        saved = json.loads(output.read_text())
        assert (saved["card"], "".join(saved["stages"])) == (card, kept)


def test_the_plan_names_real_tests_and_fits_its_time():
    for stage in plan.TESTS.values():
        for path, _, name in (test.partition("::") for test in stage):
            assert f"def {name}" in (plan.ROOT / path).read_text()
    assert set(plan.STAGE_S) == {*plan.TESTS, "benchmark"}
    assert plan.CARD_S + max(plan.STAGE_S.values()) < 9 * 60
    assert plan.CARD_S + sum(plan.STAGE_S.values()) < 20 * 60


def test_all_that_is_carried_is_pinned_and_the_machines_torch_stays():
    carried = set(pack.needed("3.12"))
    lines = (plan.ROOT / "constraints.txt").read_text().splitlines()
    assert carried <= {canonicalize_name(line.partition("==")[0]) for line in lines}
    assert {"llguidance", "msgspec", "pydantic-core", "transformers", "pluggy"} <= carried
    assert not carried & {"torch", "triton", "ray"}


def test_a_kit_that_is_too_large_is_refused_with_its_largest_file(tmp_path):
    (tmp_path / "large.whl").write_bytes(bytes(2 << 20))
    with pytest.raises(SystemExit, match=r"take 2\.0 MiB, and must be under 1\..*large\.whl"):
        pack.check_size(tmp_path.iterdir(), 1 << 20)
