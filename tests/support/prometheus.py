"""A real Prometheus on loopback, with the project's own scrape config and rules."""

import shutil
from contextlib import suppress

import httpx
import pytest
import yaml

from prefixserve.deploy.monitoring.dashboards import FOLDER
from support.cluster import Process, free_port, wait_for

MONITORING = FOLDER.parents[1]


def needs(program):
    reason = f"{program} is not installed; Debian's package `prometheus` has it"
    return pytest.mark.skipif(not shutil.which(program), reason=reason)


class Prometheus:
    """Scrapes the server on `port` twice a second."""

    def __init__(self, folder, port):
        config = yaml.safe_load((MONITORING / "prometheus.yml").read_text())
        config["global"] |= {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
        (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
        (folder / "targets.yml").write_text(yaml.safe_dump([{"targets": [f"127.0.0.1:{port}"]}]))
        shutil.copy(MONITORING / "alerts.yml", folder)
        address = f"127.0.0.1:{free_port()}"
        command = [
            "prometheus",
            f"--config.file={folder / 'prometheus.yml'}",
            f"--storage.tsdb.path={folder / 'data'}",
            f"--web.listen-address={address}",
        ]
        self._process = Process(command, folder / "log")
        self._http = httpx.Client(base_url=f"http://{address}", timeout=60, trust_env=False)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()

    def wait_for_scrape(self):
        wait_for(self._is_ready)
        wait_for(lambda: self.values("up == 1"))

    def get(self, path, **parameters):
        response = self._http.get(f"/api/v1/{path}", params=parameters)
        assert response.status_code == 200, response.text
        return response.json()["data"]

    def values(self, query):
        return [float(series["value"][1]) for series in self.get("query", query=query)["result"]]

    def _is_ready(self):
        assert self._process.popen.poll() is None, self._process.output()
        with suppress(httpx.TransportError):
            return self._http.get("/-/ready").status_code == 200
        return False
