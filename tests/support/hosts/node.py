"""Runs one host's Ray node until its raylet exits. The head also deploys a Serve config.

    node.py OWN_ADDRESS HEAD_ADDRESS CPUS [CONFIG]

`ray start --address` would need Ray's search for an outside route to be on, so this starts the node
as `ray.cluster_utils` does.
"""

import json
import socket
import sys
import time
from pathlib import Path

import ray
from ray._private.node import Node
from ray._private.parameter import RayParams

GCS_PORT = 6379


def wait_for_head(head):
    while True:
        try:
            return socket.create_connection((head, GCS_PORT), 1).close()
        except OSError:
            time.sleep(0.2)


def deploy(own, config):
    from ray.serve.schema import ServeDeploySchema

    from prefixserve.router import cluster

    ray.init(f"{own}:{GCS_PORT}", _node_ip_address=own, log_to_driver=False)
    schema = ServeDeploySchema.model_validate(json.loads(Path(config).read_text()))
    cluster.start(schema)
    cluster.deploy(schema)


def main(own, head, cpus, config=None):
    params = RayParams(
        node_ip_address=own,
        num_cpus=int(cpus),
        num_gpus=0,
        object_store_memory=80 << 20,
        include_dashboard=False,
        include_log_monitor=False,
        no_monitor=True,
    )
    if own == head:
        params.update(gcs_server_port=GCS_PORT)
        Node.start_api_server = lambda self, **_: setattr(self, "_webui_url", "")  # saves a second
    else:
        params.update(gcs_address=f"{head}:{GCS_PORT}")
        wait_for_head(head)
    node = Node(params, head=own == head, shutdown_at_exit=False, spawn_reaper=False)
    print("node", node.node_id, flush=True)
    if config:
        deploy(own, config)
    node.all_processes["raylet"][0].process.wait()


if __name__ == "__main__":
    main(*sys.argv[1:])
