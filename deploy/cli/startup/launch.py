"""Starts a private Ray instance, and runs the application on it until it is told to stop."""

import logging
import os
import shutil
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import ray
from ray import serve
from ray._private.accelerators import NvidiaGPUAcceleratorManager
from ray.serve.schema import ApplicationStatus, ServeDeploySchema

from ....configs.keys import ConfigError, parse
from ....router import cluster
from ....router.api.server.listener import bind
from ....router.table import update_copies
from ....workers.common.update_files import SESSION_SUBFOLDER, delete_copies
from ...deployments import START_ATTEMPTS
from ...placement import Hardware
from ..config import application
from ..console import say
from .preparation import Prepared
from .reaper import Reaper
from .rereading import Rereader
from .summary import summary

OBJECT_STORE_BYTES = 256 * 2**20  # only the encoders' inputs and vectors pass through it
SHUTDOWN_MARGIN_S = 15
POLL_S = 0.1
# A replica that fails with one of these would fail again, so it is not retried.
_PERMANENT_ERRORS = ("ConfigError", "ModelError", "ValueError")


def run(
    config: dict[str, Any], prepared: Callable[[], Prepared], ray_home: str, verbose: bool
) -> None:
    """Start Ray, deploy the application, and serve until SIGINT or SIGTERM.

    The variables of `isolated_environment`, except HOME, must be set before this module is
    imported. `prepared` waits for the model checks, which run while Ray starts. Its config may
    differ from `config` only in `args`.
    """
    grace_s = 0.0
    schema = parse(ServeDeploySchema, config)
    bind(schema.http_options.host, schema.http_options.port).close()  # fail early on a taken port
    reaper = Reaper()
    rereader = Rereader()
    session: Path | None = None
    name = application(config).get("name", "default")
    update_folders: dict[str, str] = {}
    try:
        may_have_gpus = NvidiaGPUAcceleratorManager.get_current_node_num_accelerators()
        gpus = prepared().gpus if may_have_gpus else 0
        session = _start_ray(Hardware.local(gpus), ray_home, verbose)
        logs = session.with_name("session_latest") / "logs"
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # Ray has just set its own
        cluster.start(schema)
        reaper.stop_polling()
        plan = prepared()
        say(f"starting the workers; Ray's logs are in {logs}")
        cluster.deploy(parse(ServeDeploySchema, plan.config))
        grace_s = plan.settings.shutdown_grace_s
        _wait_until_running(name)
        workers = serve.get_app_handle(name).workers.remote().result()
        for line in summary(plan.settings, plan.formats, schema.http_options, workers):
            say(line)
        rereader.run(name, plan)
    except KeyboardInterrupt:
        say("stopping" + (f"; running requests have {grace_s:g} s to finish" if grace_s else ""))
        with suppress(KeyboardInterrupt):  # a second signal does not wait
            update_folders = _update_folders(name) if session else {}
            if grace_s:
                cluster.shut_down(grace_s + SHUTDOWN_MARGIN_S)
    finally:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        ray.shutdown()
        reaper.close()
        if session:  # workers keep the files of the last weight update there
            shutil.rmtree(session / SESSION_SUBFOLDER, ignore_errors=True)
        for owner, folder in update_folders.items():
            delete_copies(folder, owner)


def _update_folders(name: str) -> dict[str, str]:
    """Return the folders outside Ray's session that hold models' updates, by their owners."""
    copies = update_copies.UpdateCopies(cluster.SharedStore(update_copies.NAME, name))
    return {owner: folder for owner, folder in copies.folders().items() if folder}


def _start_ray(hardware: Hardware, home: str, verbose: bool) -> Path:
    """Start Ray with `home` as its $HOME, and return its session's folder."""
    level = logging.INFO if verbose else logging.CRITICAL
    for name in ("ray", "ray.serve"):
        logging.getLogger(name).setLevel(level)
    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= level)
    _trim_ray(verbose)
    user_home = str(Path.home())
    os.environ["HOME"] = home
    try:
        context: Any = ray.init(
            address="local",
            num_cpus=sum(hardware.node_cores),
            num_gpus=hardware.gpus,
            object_store_memory=OBJECT_STORE_BYTES,
            include_dashboard=False,
            logging_level=level,
            log_to_driver=verbose,
            runtime_env={"env_vars": {"HOME": user_home}},  # for the user's caches and hub token
        )
    finally:
        os.environ["HOME"] = user_home
    return Path(context["session_dir"])


def _trim_ray(verbose: bool) -> None:
    """Patch out the Ray processes that one machine does not need.

    `ray.init` has no switch for them, and each costs a second and 50 MB.
    """
    node: Any = ray._private.node.Node
    node.start_monitor = lambda _: None  # adds and removes machines
    node.start_api_server = lambda self, **_: setattr(self, "_webui_url", "")  # reports usage
    if not verbose:
        node.start_log_monitor = lambda _: None
        ray._private.worker.print_to_stdstream = lambda *_, **__: None  # the raylet's notices


def _wait_until_running(name: str) -> None:
    """Wait for the application to run, or raise `ConfigError` with the cause of its failure.

    Serve itself would retry a failed replica for ever if another of its deployment had started.
    """
    failures: set[str] = set()  # Each message names its process, so each attempt adds one.
    while True:
        if app := serve.status().applications.get(name):
            if app.status == ApplicationStatus.RUNNING:
                return
            messages = [each.message for each in app.deployments.values()]
            failed = [message for message in messages if "failed to start" in message]
            if app.status == ApplicationStatus.DEPLOY_FAILED:
                raise ConfigError(cluster.start_failure((failed or [app.message])[0])[1])
            replicas = max(
                (sum(each.replica_states.values()) for each in app.deployments.values()), default=1
            )
            attempts = START_ATTEMPTS * max(1, replicas)
            for message in set(failed) - failures:
                failures.add(message)
                kind, cause = cluster.start_failure(message)
                if kind.endswith(_PERMANENT_ERRORS) or len(failures) >= attempts:
                    raise ConfigError(cause)
                say(f"a replica did not start, and is tried again: {cause}")
        time.sleep(POLL_S)
