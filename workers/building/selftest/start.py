"""The checks that a GPU worker passes before it takes a request."""

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

from ....kernels.cuda.libraries import installed_libraries
from ....kernels.interface import BackendUnavailable, Kernels
from ...engine.warmup import synthetic_step
from ...models.checkpoint.digest import digest_value
from ...models.decoder import Decoder
from ...models.identity import CODE, LIBRARIES
from ...runner.runner import ModelRunner
from ..start_cache import StartCache
from .cases import Case, model_cases
from .checking import check

if TYPE_CHECKING:
    from ....kernels.cuda.backend import CudaKernels

logger = logging.getLogger(__name__)

_GRAPH_TOKENS = 16
# The two passes should have equal bits. This allows for cuBLAS summing otherwise in a graph.
_GRAPH_TOLERANCE = 0.1


def describe_backend(kernels: Kernels) -> dict[str, str]:
    """Return everything but the shapes on which a check's outcome depends."""
    facts = {
        "backend": kernels.name,
        "hardware": kernels.instruction_set,
        "kernels": kernels.version,
        "dtype": str(kernels.weight_dtype),
        "cache_dtype": str(kernels.cache_dtype),
        "software": f"{CODE} ({LIBRARIES})",
    }
    if kernels.device.type == "cuda":
        facts["driver"] = cast("CudaKernels", kernels).gpu.driver()
        facts |= installed_libraries()
    return facts


def check_decoders(decoders: Sequence[Decoder], adapters: bool, cache: StartCache | None) -> None:
    """Check the CUDA kernels at the shapes and in the weight formats of these decoders."""
    kernels = cast("CudaKernels", decoders[0].kernels)
    formats = kernels.packed_formats
    cases = [
        case
        for decoder in decoders
        for case in model_cases(decoder.model, adapters, formats.values())
    ]
    check_once(kernels, list({case.name: case for case in cases}.values()), cache, list(formats))


def check_once(
    kernels: Kernels, cases: Sequence[Case], cache: StartCache | None, formats: Sequence[str] = ()
) -> None:
    """Raise `BackendUnavailable` for the first case that fails. Only a full pass is remembered."""
    names = [case.name for case in cases]
    key = digest_value(["selftest", describe_backend(kernels), names, list(formats)])
    if cache and cache.read(key) is not None:
        return
    logger.info("Checking %d kernel launches on %s.", len(cases), kernels.instruction_set)
    for case in cases:
        if failure := check(kernels, case).failure:
            raise BackendUnavailable(
                f"the kernel {case.name} failed its check on {kernels.instruction_set}: {failure}. "
                "Please report this with the file that `prefixserve selftest` writes"
            )
    if cache:
        cache.write(key, [memoryview(b"passed")])


def check_graph(runner: ModelRunner) -> None:
    """Raise `BackendUnavailable` unless a replayed step gives the states of an eager one.

    All ranks call this together. It costs two small steps, so it is not remembered.
    """
    if not runner.replays.shapes:
        return
    decoder = runner.decoder
    wanted = min(_GRAPH_TOKENS, runner.replays.shapes[-1].tokens)
    step = synthetic_step(runner.capacity, 1, wanted, vocabulary=decoder.model.vocabulary)
    tokens = len(step.chunks[0].tokens)

    def clear_states() -> None:
        if runner.states:
            runner.states.slots[0].zero_()

    clear_states()
    runner.submit(step).result()
    replayed = decoder.hidden[:tokens].float().nan_to_num(0, 0, 0)
    clear_states()
    batch, run_layers = runner.replays.unrecorded(runner.replays.fit(tokens, 1, adapters=False))
    decoder.embed(batch.tokens)
    run_layers()
    eager = decoder.hidden[:tokens].float().nan_to_num(0, 0, 0)
    if (replayed - eager).norm() > _GRAPH_TOLERANCE * eager.norm():
        raise BackendUnavailable(
            f"a replayed CUDA graph of {tokens} tokens differs from the same step run eagerly on "
            f"{decoder.kernels.instruction_set}. Set graphs.enabled to false, and report this"
        )
