from prefixserve.deploy.cli import config
from prefixserve.deploy.placement import Hardware, place

EXAMPLE = config.DEFAULT_CONFIG.with_name("gpu.yaml")


def test_the_example_gives_its_worker_a_whole_gpu():
    [model] = place(config.load(EXAMPLE)[1], Hardware([16], gpus=1)).models
    assert (model.device, model.gpus_per_worker, model.kv_cache_gb) == ("cuda", 1, None)


def test_the_example_runs_serve_as_the_default_config_does():
    example, default = config.read(EXAMPLE), config.read(config.DEFAULT_CONFIG)
    assert example | {"applications": None} == default | {"applications": None}
