"""The host memory that a config needs, found from headers before anything is loaded."""

import math
from collections import Counter

from ray._common.utils import get_system_memory

from ....configs.encoder import EncoderSettings
from ....configs.keys import ConfigError
from ....configs.settings import ModelSettings, Settings
from ....workers.building.assembly import describe_models
from ....workers.building.footprint import rank_share, weight_bytes
from ....workers.building.sizing import CPU_CACHE_GB
from ....workers.cache.tiers.tier_set import window_bytes
from ....workers.models.checkpoint import Checkpoint
from ....workers.models.loading.opening import at_load, weight_dtype
from ....workers.models.lora import lora_targets
from ....workers.runner.adapters import ON_HOST_PER_SLOT

GIB = 2**30


def check_memory(settings: Settings) -> None:
    parts: Counter[str] = Counter()
    for model in settings.models:
        workers = model.workers + model.prefill_workers
        parts.update({name: workers * int(size) for name, size in worker_bytes(model).items()})
    for encoder in settings.encoders:
        if not (encoder.on_demand or encoder.gpus_per_worker):
            parts["weights"] += encoder.workers * _encoder_bytes(encoder)
    if parts.total() > (memory := get_system_memory()):
        listed = ", ".join(f"{size / GIB:.1f} for {name}" for name, size in parts.items() if size)
        raise ConfigError(
            f"the workers need {parts.total() / GIB:.1f} GiB ({listed}), but there is "
            f"{memory / GIB:.1f} GiB of memory; lower `workers` or one of those"
        )


def worker_bytes(model: ModelSettings) -> dict[str, float]:
    """With all its ranks, by what sets the size. What is on a GPU does not count."""
    models, on_cpu = describe_models(model), not model.gpus_per_worker
    (target, spec), size = models[0], model.tensor_parallel_size  # a draft model takes its types
    dtype, quantization = weight_dtype(target, model.dtype), at_load(target, model.quantization)
    weights = 0.0
    for files, each in models:
        ranks = size if size in each.tensor_parallel_sizes else 1
        weights += weight_bytes(files, each, dtype, quantization) * ranks * rank_share(each, ranks)
    parts = {
        "weights": on_cpu * weights,
        "`kv_cache_gb`": on_cpu * size * (model.kv_cache_gb or CPU_CACHE_GB) * GIB,
        "`kv_host_gb`": model.kv_host_gb * GIB,
    }
    if model.kv_disk.path:  # its buffers, each way
        parts["`kv_disk`"] = 2 * window_bytes(parts["`kv_cache_gb`"] if on_cpu else math.inf)
    if (lora := model.lora).enabled:
        sizes = (sum(pair) for layer in lora_targets(spec, lora).layers for pair in layer.values())
        adapters = lora.max_resident * (on_cpu + ON_HOST_PER_SLOT)
        parts["`lora`"] = adapters * lora.max_rank * sum(sizes) * dtype.itemsize
    if on_cpu and target.raw_config.get("model_type") == "idefics3":
        parts["`images.feature_cache_mb`"] = model.images.feature_cache_mb * 2**20
    return parts


def _encoder_bytes(encoder: EncoderSettings) -> int:
    checkpoint = Checkpoint.of(encoder)
    stored = sum(file.stat().st_size for file in checkpoint.weight_files)
    wanted, own = (weight_dtype(checkpoint, dtype).itemsize for dtype in (encoder.dtype, "auto"))
    return stored * wanted // own
