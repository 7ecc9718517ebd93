import logging

import pytest
import ray
from ray._common.usage.usage_constants import KUBERAY_ENV
from ray.serve.config import HTTPOptions

from prefixserve.configs.keys import ConfigError
from prefixserve.configs.settings import Settings
from prefixserve.deploy import app, deployments
from prefixserve.deploy.placement import Hardware, place


def placed(hardware, **model):
    settings = Settings(models=[{"model": "m"} | model], encoders=[{"model": "e"}])
    settings = place(settings, hardware)
    return settings.models[0], settings.encoders[0]


@pytest.mark.parametrize(
    ("node_cores", "model", "threads", "cpus"),
    [
        ([2], {"workers": 2}, 1, 1),
        ([2], {"workers": 1}, 2, 2),
        ([2], {"workers": 3}, 1, 0.5),
        ([2], {"workers": 2, "threads": 2}, 2, 1),
        ([16], {"workers": 2, "threads": 3}, 3, 3),
        ([8], {"autoscaling": {"max_workers": 4}}, 2, 2),
        ([8], {"workers": 3, "prefill_workers": 1}, 2, 2),
        ([8, 8], {"workers": 3}, 4, 4),
        ([8, 8], {"workers": 1}, 8, 8),
        ([8, 8], {"tensor_parallel_size": 4}, 4, 4),
    ],
)
def test_cores_are_shared_so_that_every_worker_fits(node_cores, model, threads, cpus):
    worker, _ = placed(Hardware(node_cores, 0), **model)
    assert (worker.threads, worker.cpus_per_worker, worker.gpus_per_worker) == (threads, cpus, None)


@pytest.mark.parametrize(
    ("gpus", "workers", "share"),
    [(1, 2, 0.45), (2, 2, 0.9), (2, 3, 0.45), (3, 2, 1), (1, 7, 0.128)],
)
def test_gpus_are_shared_and_leave_room_for_the_encoder(gpus, workers, share):
    worker, encoder = placed(Hardware([16], gpus), workers=workers)
    assert (worker.gpus_per_worker, encoder.gpus_per_worker) == (share, 0.1)


def test_each_rank_takes_a_whole_gpu_and_a_bundle_of_its_workers_placement_group():
    models = [{"model": "big", "tensor_parallel_size": 2}, {"model": "small", "workers": 2}]
    big, small = place(Settings(models=models), Hardware([16], 3)).models
    assert (
        deployments._placement_group(big)["placement_group_bundles"] == [{"CPU": 1, "GPU": 1}] * 2
    )
    assert small.gpus_per_worker == 0.5 and not deployments._placement_group(small)


def test_a_model_kept_on_the_cpu_reserves_no_gpu():
    assert placed(Hardware([4], 1), device="cpu", gpus_per_worker=1)[0].gpus_per_worker is None


@pytest.mark.parametrize(("kuberay", "share"), [(True, 0.5), (False, None)])
def test_only_under_kuberay_does_a_worker_wait_for_a_gpu_to_arrive(monkeypatch, kuberay, share):
    monkeypatch.setattr(ray, "is_initialized", lambda: True)
    monkeypatch.setattr(ray, "nodes", lambda: [{"Alive": True, "Resources": {"memory": 1}}])
    monkeypatch.delenv(KUBERAY_ENV, raising=False)
    if kuberay:
        monkeypatch.setenv(KUBERAY_ENV, "1")
    worker, encoder = placed(Hardware.of_cluster(), gpus_per_worker=0.5)
    assert (worker.gpus_per_worker, encoder.gpus_per_worker) == (share, None)


def test_gpus_that_are_all_spoken_for_are_an_error():
    settings = Settings(models=[{"model": "a", "gpus_per_worker": 1}, {"model": "b"}])
    with pytest.raises(ConfigError, match="gpus_per_worker"):
        place(settings, Hardware([4], 1))


@pytest.mark.parametrize(
    ("host", "keys", "warns"), [("0.0.0.0", "", True), ("0.0.0.0", "k", False), ("::1", "", False)]
)
def test_listening_beyond_loopback_without_keys_warns(monkeypatch, caplog, host, keys, warns):
    monkeypatch.setenv("PREFIXSERVE_API_KEYS", keys)
    monkeypatch.setattr(app.cluster, "http_options", lambda: (HTTPOptions(host=host), False))
    with caplog.at_level(logging.WARNING):
        app.build({"models": [{"model": "m"}]})
    assert ("no API keys" in caplog.text) == warns


@pytest.mark.parametrize(
    ("gpus", "given", "device"), [(0, "auto", "cpu"), (2, "auto", "cuda"), (2, "cpu", "cpu")]
)
def test_a_placed_worker_is_told_its_device(gpus, given, device):
    worker, encoder = placed(Hardware([8], gpus), device=given)
    assert (worker.device, encoder.device) == (device, "cuda" if gpus else "cpu")
