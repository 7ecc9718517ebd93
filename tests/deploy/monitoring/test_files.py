import json
import subprocess

import yaml

from prefixserve.deploy.monitoring.dashboards import FOLDER, render
from support.prometheus import MONITORING, needs


def test_the_committed_dashboards_are_current():
    committed = {file.name: file.read_text() for file in FOLDER.glob("*.json")}
    assert committed == render(), "run python -m prefixserve.deploy.monitoring.dashboards"


def test_every_panel_has_a_unit_and_every_dashboard_a_model_and_a_worker_variable():
    for board in map(json.loads, render().values()):
        assert {"model", "worker"} <= {each["name"] for each in board["templating"]["list"]}
        for panel in board["panels"]:
            assert panel["type"] == "row" or panel["fieldConfig"]["defaults"]["unit"]


@needs("promtool")
def test_promtool_accepts_the_scrape_config_and_passes_the_tests_of_the_alerts():
    for arguments in ("check config prometheus.yml", "test rules alerts.test.yml"):
        command = ["promtool", *arguments.split()]
        done = subprocess.run(command, cwd=MONITORING, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr


def test_every_alert_is_tested_and_documented():
    [group] = yaml.safe_load((MONITORING / "alerts.yml").read_text())["groups"]
    cases = yaml.safe_load((MONITORING / "alerts.test.yml").read_text())["tests"]
    tested = {check["alertname"] for case in cases for check in case["alert_rule_test"]}
    assert {rule["alert"] for rule in group["rules"]} == tested
    manual = (MONITORING.parents[1] / "docs" / "monitoring.md").read_text()
    assert [name for name in tested if f"`{name}`" not in manual] == []
