"""Finds, before Ray starts, what would otherwise fail in a replica."""

from ray._common.utils import get_system_memory
from ray.serve.schema import HTTPOptionsSchema

from ...configs.encoder import EncoderSettings
from ...configs.keys import ConfigError
from ...configs.settings import ModelSettings, Settings
from ...router.api.listener import bind
from ...router.frontend.model import GeneratingModel
from ...workers.assembly import describe_models
from ...workers.footprint import rank_share, weight_bytes
from ...workers.models.checkpoint import Checkpoint
from ...workers.models.loading.opening import at_load, weight_dtype
from ...workers.sizing import CPU_CACHE_GB
from ..placement import Hardware

GIB = 2**30


def check(settings: Settings, http: HTTPOptionsSchema, hardware: Hardware) -> None:
    """Downloads the models too, so that it happens once, and in sight. `settings` are placed."""
    bind(http.host, http.port).close()
    settings.api.access.api_keys()
    settings.api.access.admin_keys()
    _check_reservations(settings, hardware)
    needed = sum(_workers(model) * _worker_bytes(model) for model in settings.models)
    needed += sum(each.workers * _encoder_bytes(each) for each in settings.encoders)
    if needed > (memory := get_system_memory()):
        raise ConfigError(
            f"the workers' weights and caches need {needed / GIB:.1f} GiB, but there is "
            f"{memory / GIB:.1f} GiB of memory; lower `workers` or `kv_cache_gb`"
        )
    for model in settings.models:  # a router's view of it checks `requests`, and needs no workers
        GeneratingModel(model)


def _check_reservations(settings: Settings, hardware: Hardware) -> None:
    """Ray would wait for ever for what it does not have."""
    ranks = [m for m in settings.models for _ in range(_workers(m) * m.tensor_parallel_size)]
    cpus = sum(model.cpus_per_worker or 0 for model in ranks)
    gpus = sum(model.gpus_per_worker or 0 for model in ranks)
    gpus += sum(each.workers * (each.gpus_per_worker or 0) for each in settings.encoders)
    for kind, wanted, there in (
        ("CPU", cpus, hardware.node_cores[0]),
        ("GPU", gpus, hardware.gpus),
    ):
        if round(wanted, 3) > there:
            raise ConfigError(
                f"the workers need {wanted:g} {kind}s, but there are {there}; check "
                f"`device`, `workers`, `tensor_parallel_size` and `{kind.lower()}s_per_worker`"
            )


def _workers(model: ModelSettings) -> int:
    return model.workers + model.prefill_workers


def _worker_bytes(model: ModelSettings) -> float:
    models = describe_models(model)
    target = models[0][0]  # whose types a draft model takes
    dtype, quantization = weight_dtype(target, model.dtype), at_load(target, model.quantization)
    size = model.tensor_parallel_size
    needed = size * (model.kv_cache_gb or CPU_CACHE_GB) * GIB
    for files, spec in models:
        ranks = size if size in spec.tensor_parallel_sizes else 1
        needed += weight_bytes(files, spec, dtype, quantization) * ranks * rank_share(spec, ranks)
    return 0 if model.gpus_per_worker else needed


def _encoder_bytes(encoder: EncoderSettings) -> float:
    checkpoint = Checkpoint.of(encoder)
    stored = sum(file.stat().st_size for file in checkpoint.weight_files)
    wanted, own = (weight_dtype(checkpoint, dtype).itemsize for dtype in (encoder.dtype, "auto"))
    return 0 if encoder.gpus_per_worker else stored * wanted / own
