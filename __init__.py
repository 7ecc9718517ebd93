"""An LLM inference server that computes each prefix once."""

from importlib import import_module
from typing import TYPE_CHECKING

from .workers.common.gc_tuning import collector_paused

if TYPE_CHECKING:
    from .deploy.llm import *  # noqa: F403

__all__ = [  # noqa: F405
    "LLM",
    "BeamSearchOutput",
    "BeamSearchParams",
    "ClassificationRequestOutput",
    "CompletionOutput",
    "EmbeddingRequestOutput",
    "LoRARequest",
    "PoolingParams",
    "PoolingRequestOutput",
    "RequestOutput",
    "SamplingParams",
    "ScoringRequestOutput",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
]


def __getattr__(name: str) -> object:
    """On first use, so that a plain import stays instant."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with collector_paused():
        return getattr(import_module(".deploy.llm", __name__), name)
