"""A private Ray instance, and the application on it until a signal comes."""

import logging
import os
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
from ...app import START_ATTEMPTS
from ...placement import Hardware
from ..config import application
from ..console import say
from .preparation import Prepared
from .reaper import Reaper
from .summary import summary

OBJECT_STORE_BYTES = 256 * 2**20  # only the encoders' inputs and vectors pass through it
SHUTDOWN_MARGIN_S = 15
POLL_S = 0.1
_LASTING = ("ConfigError", "ModelError", "ValueError")  # no other attempt would end better


def run(
    config: dict[str, Any], prepared: Callable[[], Prepared], ray_home: str, chatty: bool
) -> None:
    """Needs the environment of `isolation`, all but its HOME, to be set before this is imported.

    `prepared` waits for the checks, which go on while Ray starts. It may change `args` alone.
    """
    grace_s, schema = 0.0, parse(ServeDeploySchema, config)
    bind(schema.http_options.host, schema.http_options.port).close()
    reaper = Reaper()
    try:
        may_have_gpus = NvidiaGPUAcceleratorManager.get_current_node_num_accelerators()
        logs = _start_ray(Hardware.local(prepared().gpus if may_have_gpus else 0), ray_home, chatty)
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # Ray has just set its own
        cluster.start(schema)
        reaper.stop_polling()
        plan = prepared()
        say(f"starting the workers; Ray's logs are in {logs}")
        cluster.deploy(parse(ServeDeploySchema, plan.config))
        grace_s = plan.settings.shutdown_grace_s
        _wait_until_running(name := application(plan.config).get("name", "default"))
        workers = serve.get_app_handle(name).workers.remote().result()
        for line in summary(plan, schema.http_options, workers):
            say(line)
        while True:
            time.sleep(60)
    except KeyboardInterrupt:
        say("stopping" + (f"; running requests have {grace_s:g} s to finish" if grace_s else ""))
        if grace_s:
            with suppress(KeyboardInterrupt):  # a second signal does not wait
                cluster.shut_down(grace_s + SHUTDOWN_MARGIN_S)
    finally:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        ray.shutdown()
        reaper.close()


def _start_ray(hardware: Hardware, home: str, chatty: bool) -> Path:
    level = logging.INFO if chatty else logging.CRITICAL
    for name in ("ray", "ray.serve"):
        logging.getLogger(name).setLevel(level)
    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= level)
    _trim_ray(chatty)
    user_home, os.environ["HOME"] = str(Path.home()), home
    try:
        context: Any = ray.init(
            address="local",
            num_cpus=sum(hardware.node_cores),
            num_gpus=hardware.gpus,
            object_store_memory=OBJECT_STORE_BYTES,
            include_dashboard=False,
            logging_level=level,
            log_to_driver=chatty,
            runtime_env={"env_vars": {"HOME": user_home}},  # for the user's caches and hub token
        )
    finally:
        os.environ["HOME"] = user_home
    return Path(context["session_dir"]).with_name("session_latest") / "logs"


def _trim_ray(chatty: bool) -> None:
    """`ray.init` has no switch for these. Each process costs a second and 50 MB."""
    node: Any = ray._private.node.Node
    node.start_monitor = lambda _: None  # adds and removes machines
    node.start_api_server = lambda self, **_: setattr(self, "_webui_url", "")  # reports usage
    if not chatty:
        node.start_log_monitor = lambda _: None
        ray._private.worker.print_to_stdstream = lambda *_, **__: None  # the raylet's notices


def _wait_until_running(name: str) -> None:
    """Serve would retry a failed replica for ever if another of its kind had started."""
    failures: set[str] = set()  # each names its process
    while True:
        if app := serve.status().applications.get(name):
            if app.status == ApplicationStatus.RUNNING:
                return
            messages = [each.message for each in app.deployments.values()]
            failed = [message for message in messages if "failed to start" in message]
            if app.status == ApplicationStatus.DEPLOY_FAILED:
                raise ConfigError(_cause((failed or [app.message])[0])[1])
            for message in set(failed) - failures:
                failures.add(message)
                kind, cause = _cause(message)
                if kind.endswith(_LASTING) or len(failures) >= START_ATTEMPTS:
                    raise ConfigError(cause)
                say(f"a replica did not start, and is tried again: {cause}")
        time.sleep(POLL_S)


def _cause(traceback: str) -> tuple[str, str]:
    """The kind of exception, if there was one, and its message."""
    last = traceback.strip().splitlines()[-1]
    kind, _, message = last.partition(": ")
    return (kind, message) if message and " " not in kind else ("", last)
