"""A Ray cluster of several nodes on this machine, run by a subprocess that reads orders."""

import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

from prefixserve.deploy.cli.startup.isolation import LEAN_RAY, isolated_environment
from support.cluster import START_TIMEOUT_S, Process, script, wait_for

# Ray fixes its outward behaviour on import, so this cannot run in the tests' own process.
_MAIN = """
import sys
from ray.cluster_utils import Cluster

node = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 2**27}
cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
print("address", cluster.address, "ready", flush=True)
for order in sys.stdin:
    if order == "add\\n":
        added = cluster.add_node(**node)
    else:
        cluster.remove_node(added, allow_graceful=False)
"""


class Nodes:
    """A head with one CPU. Each added node has one more."""

    def __enter__(self):
        self._folder = tempfile.TemporaryDirectory(prefix="ps-", ignore_cleanup_errors=True)
        folder = self._path = Path(self._folder.name)
        self._env = LEAN_RAY | isolated_environment(folder) | {"RAY_TMPDIR": str(folder)}
        command = [sys.executable, "-c", _MAIN]
        self._processes = [Process(command, folder / "ray.log", self._env, subprocess.PIPE)]
        return self

    def __exit__(self, *_):
        for process in reversed(self._processes):
            print(process.output())
            process.kill()
        self._folder.cleanup()

    def serve_run(self, config):
        head = self._processes[0]
        wait_for(lambda: " ready" in head.output(), START_TIMEOUT_S)
        address = head.output().partition("address ")[2].split()[0]
        file = self._path / "config.yaml"
        file.write_text(yaml.safe_dump(config))
        command = [script("serve"), "run", "--address", address, str(file)]
        self._processes.append(Process(command, self._path / "serve.log", self._env))

    def add(self):
        self._order("add")

    def remove(self):
        """The last added, without warning."""
        self._order("remove")

    def _order(self, order):
        print(order, file=self._processes[0].popen.stdin, flush=True)
