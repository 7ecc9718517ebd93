"""Estimates the host memory that a config needs, from file headers and before any loading."""

import math
from collections import Counter

from ray._common.utils import get_system_memory

from ....configs.encoder import EncoderSettings
from ....configs.keys import ConfigError
from ....configs.settings import ModelSettings, Settings
from ....workers.building.assembly import describe_models
from ....workers.building.footprint import rank_share, stage_shares, weight_bytes
from ....workers.building.sizing import CPU_CACHE_GB
from ....workers.cache.tiers.tier_set import window_bytes
from ....workers.models.checkpoint import Checkpoint
from ....workers.models.loading.opening import at_load, weight_dtype
from ....workers.models.lora import lora_targets
from ....workers.runner.adapters import ON_HOST_PER_SLOT

GIB = 2**30


def check_memory(settings: Settings) -> None:
    """Raise `ConfigError` if the workers would need more memory than this machine has."""
    parts: Counter[str] = Counter()
    for model in settings.models:
        workers = model.workers + model.prefill_workers
        parts.update({name: workers * int(size) for name, size in worker_bytes(model).items()})
    for encoder in settings.encoders:
        if not (encoder.on_demand or encoder.gpus_per_worker):
            parts["weights"] += encoder.workers * encoder_bytes(encoder)
    if parts.total() > (memory := get_system_memory()):
        listed = ", ".join(f"{size / GIB:.1f} for {name}" for name, size in parts.items() if size)
        raise ConfigError(
            f"the workers need {parts.total() / GIB:.1f} GiB ({listed}), but there is "
            f"{memory / GIB:.1f} GiB of memory; lower `workers` or one of those"
        )


def worker_bytes(model: ModelSettings) -> dict[str, float]:
    """Return the host bytes of one worker with all its ranks, by the setting that sizes them.

    Memory on a GPU is not counted.
    """
    models = describe_models(model)  # the target, and then any draft model
    target, spec = models[0]
    on_cpu = not model.gpus_per_worker
    size = model.tensor_parallel_size
    # A draft model is loaded in the target's types.
    dtype = weight_dtype(target, model.dtype)
    quantization = at_load(target, model.quantization)
    weights = 0.0
    for checkpoint, model_spec in models:
        ranks = size if size in model_spec.tensor_parallel_sizes else 1
        whole_bytes = weight_bytes(checkpoint, model_spec, dtype, quantization)
        if model_spec is spec:
            whole_bytes = int(whole_bytes * sum(stage_shares(spec, model.pipeline_parallel_size)))
        weights += whole_bytes * ranks * rank_share(model_spec, ranks)
    cache_bytes = model.ranks * (model.kv_cache_gb or CPU_CACHE_GB) * GIB
    parts = {
        "weights": weights if on_cpu else 0,
        "`kv_cache_gb`": cache_bytes if on_cpu else 0,
        "`kv_host_gb`": model.kv_host_gb * GIB,
    }
    if model.kv_disk.path:  # the disk tier has one buffer for reads and one for writes
        parts["`kv_disk`"] = 2 * window_bytes(cache_bytes if on_cpu else math.inf)
    if (lora := model.lora).enabled:
        sizes = (sum(pair) for layer in lora_targets(spec, lora).layers for pair in layer.values())
        copies_per_slot = ON_HOST_PER_SLOT + 1 if on_cpu else ON_HOST_PER_SLOT
        adapters = lora.max_resident * copies_per_slot
        parts["`lora`"] = adapters * lora.max_rank * sum(sizes) * dtype.itemsize
    if on_cpu and spec.image_use:
        parts["`images.feature_cache_mb`"] = model.images.feature_cache_mb * 2**20
    return parts


def encoder_bytes(encoder: EncoderSettings) -> int:
    checkpoint = Checkpoint.of(encoder)
    stored = sum(file.stat().st_size for file in checkpoint.weight_files)
    loaded_itemsize = weight_dtype(checkpoint, encoder.dtype).itemsize
    stored_itemsize = weight_dtype(checkpoint, "auto").itemsize
    return stored * loaded_itemsize // stored_itemsize
