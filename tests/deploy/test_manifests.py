"""What can be known of the Docker and Kubernetes files without either."""

import json
import re
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
import ray
import typer
import yaml
from ray.serve.schema import ServeDeploySchema

from prefixserve.configs.keys import parse
from prefixserve.deploy.app import build
from prefixserve.deploy.cli import app
from prefixserve.deploy.cli.config import application, load
from prefixserve.deploy.cli.startup.launch import OBJECT_STORE_BYTES, SHUTDOWN_MARGIN_S
from prefixserve.deploy.deployments import STOP_MARGIN_S

ROOT = Path(__file__).parents[2]
DOCKERFILE = (ROOT / "Dockerfile").read_text()
COMPOSE = yaml.safe_load((ROOT / "compose.yaml").read_text())
SERVICE = yaml.safe_load((ROOT / "deploy" / "rayservice.yaml").read_text())["spec"]


@pytest.fixture
def loaded(tmp_path):
    """The Serve config and the settings of a config's text, once its application has been built."""

    def from_text(text, overrides=()):
        (tmp_path / "config.yaml").write_text(text)
        config, settings = load(tmp_path / "config.yaml", None, overrides)
        build(application(config)["args"])
        return parse(ServeDeploySchema, config), settings

    return from_text


def test_compose_starts_the_image_on_a_config_that_loads_and_gives_it_time_to_stop(loaded):
    server = COMPOSE["services"]["prefixserve"]
    _, name, *arguments = json.loads(re.search(r"^ENTRYPOINT (.*)", DOCKERFILE, re.M)[1])
    command = typer.main.get_command(app).commands[name]
    options = command.make_context(name, arguments + server["command"]).params
    [mounted] = [each for each in server["configs"] if each["target"] == str(options["config"])]
    text = COMPOSE["configs"][mounted["source"]]["content"]
    config, settings = loaded(text, [f"host={options['host']}"])

    port = config.http_options.port
    assert (config.http_options.host, server["ports"]) == ("0.0.0.0", [f"127.0.0.1:8000:{port}"])
    assert f"127.0.0.1:{port}/ready" in DOCKERFILE
    targets = yaml.safe_load(COMPOSE["configs"]["targets"]["content"])
    assert targets == [{"targets": [f"prefixserve:{port}"]}]
    assert int(server["stop_grace_period"][:-1]) > settings.shutdown_grace_s + SHUTDOWN_MARGIN_S
    assert int(server["shm_size"][:-1]) * 2**20 > OBJECT_STORE_BYTES


def test_every_image_is_tagged_with_the_packages_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    for file in ("compose.yaml", "deploy/rayservice.yaml", "docs/deployment.md"):
        assert set(re.findall(r"prefixserve:(\d+\.[\d.]+)", (ROOT / file).read_text())) == {version}


def test_compose_publishes_on_loopback_only_and_mounts_files_that_exist():
    for service in COMPOSE["services"].values():
        assert all(port.startswith("127.0.0.1:") for port in service["ports"])
        for source in (volume.split(":")[0] for volume in service["volumes"]):
            assert source in COMPOSE["volumes"] or (ROOT / source).exists()


def test_the_image_is_given_every_part_of_the_package():
    kept = {line[1:] for line in (ROOT / ".dockerignore").read_text().split() if line[0] == "!"}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    data = project["tool"]["setuptools"]["package-data"]["prefixserve"]
    parts = {pattern.split("/")[0] for pattern in data}
    assert parts | {"__init__.py", "pyproject.toml", project["project"]["readme"]} <= kept
    assert [name for name in kept if not (ROOT / name).exists()] == []


def test_compiled_gpu_kernels_are_kept_on_the_volumes():
    [group] = SERVICE["rayClusterConfig"]["workerGroupSpecs"]
    pod = group["template"]["spec"]
    [mount], [volume] = pod["containers"][0]["volumeMounts"], pod["volumes"]
    assert mount["name"] == volume["name"]
    assert f"cache:{mount['mountPath']}" in COMPOSE["services"]["prefixserve"]["volumes"]
    for variable in ("TRITON_CACHE_DIR", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH"):
        assert f" {variable}={mount['mountPath']}/" in DOCKERFILE


@pytest.mark.parametrize(
    ("extras", "cuda", "builds"),
    [
        ("", None, True),
        ("[cuda]", "13.0", True),
        ("[cuda]", None, False),
        ("[cuda]", "12.8", False),
    ],
)
def test_an_image_for_gpus_builds_only_with_a_torch_for_them(monkeypatch, extras, cuda, builds):
    check = re.search(r'^RUN python -c "(.*)" "\$\{EXTRAS}"$', DOCKERFILE, re.M)[1]
    torch = SimpleNamespace(__version__="2.13.0", version=SimpleNamespace(cuda=cuda))
    monkeypatch.setitem(sys.modules, "torch", torch)
    monkeypatch.setattr(sys, "argv", ["-c", extras])
    with pytest.raises(SystemExit) as stop:
        exec(check)
    assert stop.value.code == (False if builds else "torch 2.13.0 is not built for CUDA 13")


def test_the_ray_service_has_a_config_that_loads_and_pods_that_fit_it(loaded):
    cluster = SERVICE["rayClusterConfig"]
    assert cluster["rayVersion"].split(".")[:2] == ray.__version__.split(".")[:2]
    # The operator sends the text to Serve as it is, without the built-in config's defaults.
    config = parse(ServeDeploySchema, yaml.safe_load(SERVICE["serveConfigV2"]))
    _, settings = loaded(SERVICE["serveConfigV2"])
    assert (config.http_options.host, config.proxy_location) == ("0.0.0.0", "EveryNode")

    [model], [group] = settings.models, cluster["workerGroupSpecs"]
    assert (group["minReplicas"], group["maxReplicas"]) == (model.workers, model.max_workers)
    [worker] = group["template"]["spec"]["containers"]
    assert int(worker["resources"]["limits"]["cpu"]) == model.cpus_per_worker == model.threads
    for pod in (cluster["headGroupSpec"]["template"]["spec"], group["template"]["spec"]):
        [container] = pod["containers"]
        assert {"name": "serve", "containerPort": config.http_options.port} in container["ports"]
        assert pod["terminationGracePeriodSeconds"] > settings.shutdown_grace_s + STOP_MARGIN_S
