"""Works out a loaded model's version, and its worker's identity.

The identity covers everything that can change a bit of KV, so workers with equal identities can
exchange blocks.
"""

from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from ...kernels.interface import Kernels
from ..common.protocol.hashing import CacheIdentity, WorkerIdentity
from ..common.protocol.version import ModelVersion
from .checkpoint import Checkpoint
from .checkpoint.digest import digest_files, digest_value
from .generic.spec import GenericSpec
from .layers.rotary import LongRotary, Rotary
from .spec import ModelSpec

# These libraries fill in configs, compute rotary frequencies, read and quantise weights, and decode
# images.
_LIBRARIES = ("gguf", "numpy", "pillow", "safetensors", "torch", "transformers")
_ROTARY_ROWS = 16  # how many positions of each rotary table go into the identity


def digest_source(package: Path) -> str:
    """Hash all the code that a worker runs, so that no list of relevant files can go stale."""
    files = [path for part in ("kernels", "workers") for path in (package / part).rglob("*")]
    sources = [path for path in files if path.suffix in (".py", ".h", ".cpp", ".cu", ".cuh")]
    return digest_files(sorted(sources))[:12]


# Read on import, so that they describe the code that runs even if it is upgraded on disk later.
CODE = digest_source(Path(__file__).parents[2])
LIBRARIES = ", ".join(f"{name} {version(name)}" for name in _LIBRARIES)


def model_version(checkpoint: Checkpoint, model: ModelSpec) -> ModelVersion:
    """Return the checkpoint's version, noting whether LongRoPE's long frequencies are used.

    `model` must have the context length that is served, since that decides it.
    """
    long_rope = any(
        isinstance(rotary, LongRotary) and model.context_tokens > rotary.short_context
        for rotary in _rotaries(model)
    )
    if isinstance(model, GenericSpec) and model.short_context:
        long_rope = model.context_tokens > model.short_context
    return replace(checkpoint.version, long_rope=long_rope)


def worker_identity(
    cache: CacheIdentity,
    model: ModelSpec,
    kernels: Kernels,
    block_shape: Sequence[int],
    ranks: int,
    stage_edges: Sequence[int] = (),
) -> WorkerIdentity:
    """Return the identity of a worker that runs `model` on `kernels`."""
    slices = f" on {ranks} ranks" if ranks > 1 else ""
    if stage_edges:
        slices += f", in stages between the layers {', '.join(map(str, stage_edges))}"
    head = f", with the head {model.head.identity}" if model.head else ""
    tables = [(repr(rotary), rotary.table(_ROTARY_ROWS).tolist()) for rotary in _rotaries(model)]
    return WorkerIdentity(
        cache,
        backend=kernels.name,
        instruction_set=kernels.instruction_set,
        kernel_version=kernels.version,
        products=str(kernels.matmul_dtype),
        kv_dtype=str(kernels.cache_dtype),
        layout="x".join(map(str, block_shape)) + f" {kernels.cache_order}{slices}{head}",
        code=f"{CODE} through transformers" if isinstance(model, GenericSpec) else CODE,
        libraries=LIBRARIES,
        rotary=digest_value(tables)[:12],
    )


def _rotaries(model: ModelSpec) -> list[Rotary]:
    """Return the model's distinct rotary embeddings."""
    rotaries = (getattr(module, "rotary", None) for module in model.modules())
    return list(dict.fromkeys(rotary for rotary in rotaries if rotary))
