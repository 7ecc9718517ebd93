"""Has a GPU worker check and tune its kernels as it starts, and remembers what it found."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from typing import TYPE_CHECKING, cast

import msgspec

from ...configs.engine import EngineSettings
from ...kernels.cuda.tuning import Findings, Tuner
from ...kernels.interface import Heads, Kernels
from ..models.checkpoint import Checkpoint
from ..models.checkpoint.digest import digest_value
from ..models.decoder import Decoder
from ..runner.inputs import Shape
from ..runner.replay import Buckets
from ..runner.runner import ModelRunner
from .selftest.cases import encoder_cases
from .selftest.start import check_decoders, check_once, describe_backend
from .sizing import graph_buckets, smallest_capacities
from .start_cache import StartCache

if TYPE_CHECKING:
    from ...kernels.cuda.backend import CudaKernels


def check_and_tune(
    settings: EngineSettings,
    decoders: Sequence[Decoder],
    step_tokens: int,
    cache: StartCache | None,
) -> None:
    """Run the self-test, and then choose the way to run each operation at each size of step.

    All ranks call this together. It comes before the memory's peak is measured, so that the peak
    has the scratch of the ways that were chosen, and none of the trials'.
    """
    kernels = cast("CudaKernels", decoders[0].kernels)
    tuner = kernels.gpu.tuner
    buckets = graph_buckets(settings, decoders)
    assert buckets is not None
    capacities = smallest_capacities(settings, decoders, step_tokens)
    with remembered(tuner, _key(kernels), cache):
        with tuner.trying(timing_s=0):
            check_decoders(decoders, settings.lora.enabled, cache)
        with tuner.trying(settings.tuning_s):
            for decoder, capacity in zip(decoders, capacities, strict=True):
                _run_every_size(ModelRunner(decoder, capacity, buckets), buckets)


@contextmanager
def trying_ways(kernels: Kernels) -> Iterator[Findings]:
    """Check and time every way of whatever runs meanwhile. Only the CUDA back end has ways."""
    if kernels.name != "cuda":
        yield Findings()
        return
    tuner = cast("CudaKernels", kernels).gpu.tuner
    with tuner.trying(math.inf):
        yield tuner.findings


def check_encoder(kernels: Kernels, checkpoint: Checkpoint) -> None:
    """Run the self-test at an encoder's sizes, if it is on a GPU. Its ways are not timed."""
    if kernels.device.type != "cuda":
        return
    tuner = cast("CudaKernels", kernels).gpu.tuner
    config = checkpoint.config
    count = config.num_attention_heads
    size = getattr(config, "head_dim", None) or config.hidden_size // count
    heads = Heads(count, getattr(config, "num_key_value_heads", None) or count, size)
    cache = StartCache.open()
    with remembered(tuner, _key(kernels), cache), tuner.trying(timing_s=0):
        check_once(kernels, encoder_cases(config.hidden_size, heads), cache)


def _key(kernels: Kernels) -> str:
    return digest_value(["ways", describe_backend(kernels)])


@contextmanager
def remembered(tuner: Tuner, key: str, cache: StartCache | None) -> Iterator[None]:
    """Give the tuner an earlier start's findings, and keep its own even if this start fails."""
    if cache and (stored := cache.read(key)) is not None:
        tuner.findings = msgspec.json.decode(stored, type=Findings)
    known = deepcopy(tuner.findings)
    try:
        yield
    finally:
        if cache and tuner.findings != known:
            cache.write(key, [memoryview(msgspec.json.encode(tuner.findings))])


def _run_every_size(runner: ModelRunner, buckets: Buckets) -> None:
    """Run a step of padding in each range of sizes, so that every launch meets the tuner.

    Small steps come first, since most steps are small and the time for tuning may run out.
    """
    capacity = runner.capacity
    decoder = runner.decoder
    runner.inputs.fill((), Shape(capacity.step_tokens, capacity.sequences), [])
    runner.inputs.staging.upload()
    for rows in _doublings(len(runner.logits)):
        decoder.logits(decoder.hidden[:rows], runner.logits[:rows])
    ungraphed = Buckets((1, capacity.sequences), _doublings(capacity.step_tokens))
    for shape in sorted({*buckets.shapes(capacity), *ungraphed.shapes(capacity)}):
        _, run_layers = runner.replays.unrecorded(shape)
        run_layers()


def _doublings(most: int) -> list[int]:
    """Return the powers of two below `most`, and then `most`."""
    return [*(2**power for power in range((most - 1).bit_length())), most]
