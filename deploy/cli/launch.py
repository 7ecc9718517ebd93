"""`prefixserve serve`: a private Ray instance, and the application on it until a signal comes."""

import logging
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import ray
import torch
from ray import serve
from ray.serve.schema import ApplicationStatus, ServeDeploySchema

from ...configs.keys import ConfigError, parse
from ...configs.settings import Settings
from ...router import cluster
from ..placement import Hardware, place
from . import preflight
from .config import application

OBJECT_STORE_BYTES = 256 * 2**20  # only the encoders' inputs and vectors pass through it
SHUTDOWN_MARGIN_S = 15
POLL_S = 0.25


def run(config: dict[str, Any], settings: Settings, ray_home: str) -> None:
    """Needs the environment of `isolation`, all but its HOME, to be set before this is imported."""
    schema = parse(ServeDeploySchema, config)
    hardware = Hardware.local(torch.cuda.device_count())
    preflight.check(place(settings, hardware), schema.http_options, hardware)
    try:
        _start_ray(hardware, ray_home)
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # Ray has just set its own
        cluster.deploy(schema)
        _wait_until_running(application(config).get("name", "default"))
        _announce(settings, schema)
        while True:
            time.sleep(60)
    except KeyboardInterrupt:
        _say(f"stopping; running requests have {settings.shutdown_grace_s:g} s to finish")
        with suppress(KeyboardInterrupt):  # a second signal does not wait
            cluster.shut_down(settings.shutdown_grace_s + SHUTDOWN_MARGIN_S)
    finally:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        ray.shutdown()


def _start_ray(hardware: Hardware, home: str) -> None:
    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    user_home, os.environ["HOME"] = str(Path.home()), home
    try:
        ray.init(
            address="local",
            num_cpus=sum(hardware.node_cores),
            num_gpus=hardware.gpus,
            object_store_memory=OBJECT_STORE_BYTES,
            include_dashboard=False,
            logging_level=logging.WARNING,
            runtime_env={"env_vars": {"HOME": user_home}},  # for the user's caches and hub token
        )
    finally:
        os.environ["HOME"] = user_home


def _wait_until_running(name: str) -> None:
    """Serve would retry a failed replica for ever if another of its kind had started."""
    while True:
        if app := serve.status().applications.get(name):
            if app.status == ApplicationStatus.RUNNING:
                return
            messages = [each.message for each in app.deployments.values()]
            failures = [message for message in messages if "failed to start" in message]
            if failures or app.status == ApplicationStatus.DEPLOY_FAILED:
                raise ConfigError(_cause((failures or [app.message])[0]))
        time.sleep(POLL_S)


def _cause(traceback: str) -> str:
    last = traceback.strip().splitlines()[-1]
    kind, _, message = last.partition(": ")
    return message if message and " " not in kind else last


def _announce(settings: Settings, schema: ServeDeploySchema) -> None:
    http = schema.http_options
    names = [model.name for model in settings.models] + [each.name for each in settings.encoders]
    scheme = "https" if http.ssl_certfile else "http"
    host = f"[{http.host}]" if ":" in http.host else http.host
    _say(f"serving {', '.join(names)} at {scheme}://{host}:{http.port}")


def _say(text: str) -> None:
    print(f"prefixserve: {text}", file=sys.stderr, flush=True)
