"""Tells Serve which worker to stop when a model shrinks. This runs in Serve's controller.

Serve first stops replicas that have not started, and then those whose node it could give back: not
the head, and with the fewest replicas. It has no setting for the order among workers that are equal
in that, so this module wraps the private method that chooses.
"""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from ray.serve._private.common import DeploymentID, ReplicaID
from ray.serve._private.deployment_scheduler import DeploymentScheduler

_serves_choice = DeploymentScheduler._get_replicas_to_stop
_loss_costs: dict[DeploymentID, Mapping[ReplicaID, float]] = {}


def prefer_cheapest(deployment: DeploymentID, loss_costs: Mapping[ReplicaID, float]) -> None:
    """Have the deployment's next downscaling stop the workers with the lowest of these costs."""
    _loss_costs[deployment] = loss_costs
    DeploymentScheduler._get_replicas_to_stop = _replicas_to_stop  # type: ignore[assignment]


def _replicas_to_stop(
    scheduler: DeploymentScheduler, deployment: DeploymentID, *args: Any, **kwargs: Any
) -> set[ReplicaID]:
    """Swap each worker that Serve chooses for the cheapest one on a node of the same kind."""
    chosen = _serves_choice(scheduler, deployment, *args, **kwargs)
    costs = _loss_costs.pop(deployment, None)
    if costs is None:
        return chosen
    nodes = scheduler._running_replicas[deployment]
    replicas_by_node = scheduler._get_node_to_running_replicas()

    def node_kind(replica: ReplicaID) -> tuple[bool, int] | str:
        node = nodes[replica]
        replicas = len(replicas_by_node[node])
        # Serve empties one shared node before it begins on another.
        return (node == scheduler._head_node_id, replicas) if replicas == 1 else node

    to_stop = chosen - nodes.keys()
    by_cost = sorted(nodes, key=lambda replica: costs.get(replica, 0.0))
    for kind, count in Counter(map(node_kind, chosen & nodes.keys())).items():
        to_stop.update([replica for replica in by_cost if node_kind(replica) == kind][:count])
    return to_stop
