"""Decides how much KV and recurrent state a worker gets, and so how long a context it serves."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple, cast

from ...configs.engine import EngineSettings
from ..common.protocol.worker_info import Capacity
from ..engine.step import MAX_STEP_DRAFTS
from ..engine.warmup import synthetic_step
from ..models.checkpoint import ModelError
from ..models.decoder import Decoder
from ..models.generic.spec import GenericSpec
from ..models.layout import StateLayout
from ..runner.page_copier import STAGING_BYTES, save_staging_bytes
from ..runner.replay import Buckets
from ..runner.runner import ModelRunner

if TYPE_CHECKING:
    from ...kernels.cuda.backend import CudaKernels

logger = logging.getLogger(__name__)

_GIB = 2**30
CPU_CACHE_GB = 2.0
# Allowances for what the driver holds outside torch, which it does not report for each process.
_CONTEXT_BYTES = _GIB
_GRAPH_BYTES = 4 << 20
# NCCL's buffers are measured. More than this is taken to be another process's memory.
_MAX_EXCHANGE_BYTES = 4 * _GIB
_LOG_SHARE = 1 / 8  # the largest part of the recurrent state's budget that logs drafts
_EMPTY_BLOCKS = 1 << 18  # for a model without attention, whose blocks only name prefixes


class StateAllocation(NamedTuple):
    """The part of the cache that holds recurrent state."""

    slots: int
    log_rows: int
    bytes: int


def cache_budget_bytes(
    settings: EngineSettings, decoders: Sequence[Decoder], step_tokens: int, gpu_share: float
) -> int:
    """Return the memory that this rank can give to KV and recurrent state.

    On a GPU this runs steps to measure their peak, so all ranks must call it together.
    """
    if _fills_gpu(settings, decoders):
        smallest = smallest_capacities(settings, decoders, step_tokens)
        return _left_on_gpu(settings, decoders, smallest, gpu_share)
    return int((settings.kv_cache_gb or CPU_CACHE_GB) * _GIB)


def size_cache(
    settings: EngineSettings, decoders: Sequence[Decoder], step_tokens: int, cache_bytes: int
) -> list[Capacity]:
    """Divide `cache_bytes` into a capacity for the model and one for any draft model.

    Each holds about as many tokens. Raises `ModelError` if the configured context does not fit.
    """
    size = settings.block_size
    smallest = smallest_capacities(settings, decoders, step_tokens)
    remedy = "kv_cache_gb"
    if _fills_gpu(settings, decoders):
        remedy = "gpu_memory_utilization or gpus_per_worker"

    # The bytes of one block in every cache group of every model.
    row_bytes = sum(decoder.block_bytes(size) * len(decoder.layout.windows) for decoder in decoders)
    states = StateAllocation(0, 0, 0)
    if any(capacity.states for capacity in smallest):
        layouts = [decoder.states for decoder in decoders]
        states = size_states(settings, layouts, cache_bytes, row_bytes > 0, remedy)
    cache_bytes -= states.bytes
    capacities = [
        replace(
            capacity,
            blocks=cache_bytes * len(capacity.windows) // row_bytes if row_bytes else _EMPTY_BLOCKS,
            sequences=min(capacity.sequences, states.slots)
            if capacity.states
            else capacity.sequences,
            states=states.slots if capacity.states else 0,
            log_rows=states.log_rows if capacity.states else 0,
        )
        for capacity in smallest
    ]
    wanted = capacities[0].context_tokens
    fitting = 1 + capacities[0].max_new_tokens(1, 1)
    if fitting < (settings.max_context_tokens or min(size, wanted)):
        if states.slots:
            remedy += " or lower state_cache_gb,"
        raise ModelError(
            f"{cache_bytes / _GIB:.3g} GiB of KV cache holds {fitting} tokens of "
            f"{settings.model!r}, and its context is {wanted}; raise {remedy} or lower "
            "max_context_tokens"
        )
    if fitting < wanted:
        logger.warning("The KV cache limits the context to %d of %d tokens", fitting, wanted)
    return [
        replace(capacity, context_tokens=min(capacity.context_tokens, fitting))
        for capacity in capacities
    ]


def size_states(
    settings: EngineSettings,
    layouts: Sequence[StateLayout],
    cache_bytes: int,
    has_attention: bool,
    remedy: str,
) -> StateAllocation:
    """Decide how many state slots and log rows the model, and any draft model, each get.

    `remedy` names the settings that an error should tell the user to raise.
    """
    slot_bytes = sum(layout.slot_bytes for layout in layouts)
    row_bytes = sum(layout.row_bytes for layout in layouts)
    budget = min(cache_bytes, max(slot_bytes, cache_bytes // 2)) if has_attention else cache_bytes
    if settings.state_cache_gb:
        budget = int(settings.state_cache_gb * _GIB)
        if budget > cache_bytes:
            raise ModelError(
                f"state_cache_gb is {settings.state_cache_gb:g}, but it is a part of the cache, "
                f"which has {cache_bytes / _GIB:.3g} GiB; lower it or raise {remedy}"
            )
        remedy = "state_cache_gb"
    if budget < slot_bytes:
        raise ModelError(
            f"A sequence of {settings.model!r} has {slot_bytes / _GIB:.3g} GiB of recurrent state, "
            f"and there is room for {budget / _GIB:.3g} GiB; raise {remedy}"
        )
    rows = 0
    if settings.speculation.drafter != "none":
        # A step replays the rows that the last one logged while it logs its own, so it needs both.
        rows = min(2 * MAX_STEP_DRAFTS, int(_LOG_SHARE * (budget - slot_bytes)) // row_bytes)
    slots = (budget - rows * row_bytes) // slot_bytes
    if slots < settings.max_running_sequences:
        logger.info("The memory for recurrent state limits a batch to %d sequences", slots)
    return StateAllocation(slots, rows, slots * slot_bytes + rows * row_bytes)


def graph_buckets(settings: EngineSettings, decoders: Sequence[Decoder]) -> Buckets | None:
    """Return the shapes for which to record CUDA graphs, or None for another back end."""
    if decoders[0].kernels.name != "cuda":
        return None
    # Transformers' modules may read values on the host, which a graph cannot.
    if any(isinstance(decoder.model, GenericSpec) for decoder in decoders):
        return Buckets((), ())
    return Buckets.of(settings.graphs, settings.max_running_sequences)


def _fills_gpu(settings: EngineSettings, decoders: Sequence[Decoder]) -> bool:
    """Whether the cache takes whatever is left of the worker's share of a GPU."""
    return settings.kv_cache_gb is None and decoders[0].kernels.name == "cuda"


def smallest_capacities(
    settings: EngineSettings, decoders: Sequence[Decoder], step_tokens: int
) -> list[Capacity]:
    """Return each decoder's limits, with a cache of only one block and one state."""
    return [
        Capacity(
            context_tokens=decoder.model.context_tokens,
            sequences=settings.max_running_sequences,
            step_tokens=step_tokens,
            blocks=1,
            block_size=settings.block_size,
            windows=decoder.layout.windows,
            states=1 if decoder.states.levels else 0,
        )
        for decoder in decoders
    ]


def _left_on_gpu(
    settings: EngineSettings,
    decoders: Sequence[Decoder],
    capacities: Sequence[Capacity],
    gpu_share: float,
) -> int:
    """Return the bytes of the worker's share that the weights and the largest step leave free.

    Only this process's memory counts against its share, so workers on one GPU may start in any
    order.
    """
    gpu = cast("CudaKernels", decoders[0].kernels).gpu
    buckets = graph_buckets(settings, decoders)
    assert buckets is not None
    memory = gpu.measure(lambda: _run_largest_steps(decoders, capacities, buckets.largest()))
    graphs = sum(len(buckets.shapes(capacity)) for capacity in capacities)
    if settings.lora.enabled:
        graphs *= 2  # Each shape is recorded with adapters and without.
    needed = memory.peak_bytes + _CONTEXT_BYTES + graphs * _GRAPH_BYTES
    if settings.kv_host_gb or settings.kv_disk.path:
        block_bytes = decoders[0].block_bytes(settings.block_size)
        needed += STAGING_BYTES + save_staging_bytes(capacities[0], block_bytes)
    share = int(memory.total_bytes * gpu_share * settings.gpu_memory_utilization)
    if decoders[0].exchange:
        share -= min(memory.outside_bytes, _MAX_EXCHANGE_BYTES)
    usable = min(share, memory.available_bytes)
    if usable < share:
        logger.warning(
            "Only %.1f GiB of the GPU's memory is available, and this worker's share is %.1f GiB",
            usable / _GIB,
            share / _GIB,
        )
    if usable <= needed:
        raise ModelError(
            f"{settings.model!r} needs {needed / _GIB:.1f} GiB of GPU memory before any KV cache, "
            f"and this worker has {usable / _GIB:.1f} GiB; raise gpu_memory_utilization or "
            "gpus_per_worker or tensor_parallel_size, or lower max_step_tokens"
        )
    return usable - needed


def _run_largest_steps(
    decoders: Sequence[Decoder], capacities: Sequence[Capacity], buckets: Buckets
) -> None:
    """Run the steps that need the most memory, on runners that have one block of cache.

    The runners are otherwise like the real ones, and are all alive at once. Capturing `buckets`
    brings the graphs' memory pool into the peak, and the real graphs then reuse that pool.
    """
    runners = [
        ModelRunner(decoder, capacity, buckets)
        for decoder, capacity in zip(decoders, capacities, strict=True)
    ]
    for runner in runners:
        if runner.replays.shapes:
            runner.replays.record_buckets(adapters=False)
    for runner, capacity in zip(runners, capacities, strict=True):
        for sequences in (1, capacity.sequences):
            drafts = MAX_STEP_DRAFTS // sequences
            step = synthetic_step(capacity, sequences, capacity.step_tokens, drafts)
            runner.submit(step).result()
