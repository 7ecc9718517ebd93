"""How a job reports to the kit as it goes. This is a pytest plugin too."""

import json
import os

EVENTS_VARIABLE = "PREFIXSERVE_GPU_EVENTS"


def emit(**event):
    """Append an event to the kit's file. Outside the kit there is none, and nothing happens."""
    if path := os.environ.get(EVENTS_VARIABLE):
        with open(path, "a") as file:
            print(json.dumps(event), file=file)


def pytest_addoption(parser):
    parser.addoption("--one-case", action="store_true", help="run one case of each test")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--one-case"):
        chosen = {}
        for item in sorted(items, key=lambda item: "emulated" not in item.name):
            chosen.setdefault(item.function, item)
        items[:] = [item for item in items if chosen[item.function] is item]


def pytest_runtest_logstart(nodeid):
    emit(running=nodeid)


def pytest_runtest_logreport(report):
    if report.when == "call" or not report.passed:
        result = {"test": report.nodeid, "outcome": report.outcome, "s": round(report.duration, 2)}
        emit(result=result if report.passed else result | {"why": report.longreprtext[-3000:]})


def pytest_runtest_logfinish():
    emit(running=None)
