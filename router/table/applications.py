"""Keeps Serve's applications in step with the table, and reports what Serve is doing."""

import re
from collections.abc import Mapping
from typing import Any

import ray
from ray import serve
from ray.serve.handle import DeploymentHandle

from .. import cluster
from .entries import MAIN, Entry, Phase, Role, Table
from .planning import ServeStatus
from .platform import Platform


class Applications:
    """One router's view of Serve. All that asks or tells its controller blocks."""

    def __init__(self, platform: Platform, configured: Mapping[str, DeploymentHandle]) -> None:
        self._platform = platform
        self._configured = configured
        self.can_change = ray.is_initialized()  # Serve's local testing mode has no controller
        self.router = "local"
        if self.can_change:
            context = serve.get_replica_context()
            self.router = context.replica_id.unique_id
            self._main = context.app_name
            self._router_deployment = context.deployment
        self._seen: dict[str, Any] = {}

    def handles(self, entry: Entry) -> list[DeploymentHandle]:
        return [
            self._configured[name]
            if application == MAIN and name in self._configured
            else cluster.future_handle(self._full_name(application), name)
            for application, name in entry.deployments
        ]

    def observe(self, table: Table) -> ServeStatus:
        """Return what Serve says of the routers and entries of a table that was read earlier.

        The order matters: a router or a deployment that is in the table, and that Serve does not
        list afterwards, is gone rather than new.
        """
        stopping = [entry for entry in table.entries if entry.phase == Phase.STOPPING]
        if not self.can_change:
            return ServeStatus(stopped=frozenset(entry.id for entry in stopping))
        self._seen = cluster.applications()
        routers = (self._details(MAIN, self._router_deployment) or {}).get("replicas", [])
        mentioned = {each for entry in table.entries for each in (*entry.holders, *entry.waiters)}
        return ServeStatus(
            running_routers=frozenset(
                each["replica_id"] for each in routers if each["state"] == "RUNNING"
            ),
            dead_routers=frozenset(mentioned - {each["replica_id"] for each in routers}),
            deployed=frozenset(
                entry.id for entry in table.entries if all(self._all_details(entry))
            ),
            stopped=frozenset(entry.id for entry in stopping if self._has_stopped(entry)),
            start_errors={
                entry.id: cluster.start_failure(details["message"])[1]
                for entry in table.entries
                for details in filter(None, self._all_details(entry))
                if entry.is_starting and "failed to start" in details["message"]
            },
        )

    def reconcile(self, table: Table) -> None:
        """Create and delete applications, given a table that was read after the last `observe`."""
        if self._seen[self._main]["status"] == "DELETING":
            return  # a shutdown is deleting the models' applications too
        wanted = set()
        for entry in table.entries:
            for index, (application, _) in enumerate(entry.deployments):
                name = self._full_name(application)
                wanted.add(name)
                if name not in self._seen and entry.role != Role.RETIRED:
                    self._platform.deploy(entry, index, name)
        self._delete_others(wanted)

    def delete_with_main(self) -> bool:
        """If the routers' application is being deleted, delete the models' too, and return True."""
        self._seen = cluster.applications()
        if self._main in self._seen and self._seen[self._main]["status"] != "DELETING":
            return False
        self._delete_others(set())
        return True

    def _delete_others(self, wanted: set[str]) -> None:
        ours = re.compile(re.escape(f"{self._main}-model-") + r"[0-9a-f]{12}-\d")
        for name in self._seen.keys() - wanted:
            if ours.fullmatch(name) and self._seen[name]["status"] != "DELETING":
                cluster.delete_application(name)

    def _full_name(self, application: str) -> str:
        return self._main if application == MAIN else f"{self._main}-model-{application}"

    def _details(self, application: str, deployment: str) -> dict[str, Any] | None:
        deployments = self._seen.get(self._full_name(application), {}).get("deployments", {})
        return deployments.get(deployment)

    def _all_details(self, entry: Entry) -> list[dict[str, Any] | None]:
        return [self._details(*deployment) for deployment in entry.deployments]

    def _has_stopped(self, entry: Entry) -> bool:
        return not any(
            details["replicas"] or details["target_num_replicas"]
            for details in filter(None, self._all_details(entry))
        )
