"""What a probe found out about a model that runs through transformers."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ....kernels.exchange import Rank
from ....kernels.interface import Heads
from ..checkpoint import ModelError
from ..layers.base import Shapes
from ..layout import CacheSpec
from ..spec import ModelSpec


class Unsupported(Exception):
    """The model does something that cannot be paged. The text continues "it ..."."""


@dataclass(frozen=True)
class AttentionSpec:
    """One call of the attention interface in a forward pass."""

    heads: Heads  # if keys and values differ in size, the narrower are padded with zeros
    window: int | None


@dataclass(frozen=True, kw_only=True)
class GenericSpec(ModelSpec):
    """A decoder whose layers are transformers' modules, so `layers` is empty.

    Each call of attention counts as a layer of the KV cache. Names are those of transformers'
    parameters and modules.
    """

    class_name: str
    attentions: tuple[AttentionSpec, ...]
    parameters: Mapping[str, tuple[int, ...]] = field(repr=False)
    # The matrices that the kernels take over, and whether each is stored `[inputs, outputs]`.
    packed: Mapping[str, bool] = field(repr=False)
    expert_modules: tuple[str, ...] = field(repr=False)
    padded_modules: frozenset[str] = field(repr=False)  # those that run under `WholeVectors`
    # The torch functions that remain, and whose bits may depend on the batch.
    batch_dependent: tuple[str, ...]
    logit_scale: float
    # With LongRoPE, the longest context for which the short frequencies are used.
    short_context: int | None

    @property
    def caches(self) -> dict[int, CacheSpec]:
        return {
            index: CacheSpec(attention.heads.kv, attention.heads.size, attention.window)
            for index, attention in enumerate(self.attentions)
        }

    @property
    def has_experts(self) -> bool:
        return bool(self.expert_modules)

    def weight_shapes(self) -> Shapes:
        return dict(self.parameters)

    def can_split(self, rank: Rank) -> bool:
        return rank.size == 1

    def check_ranks(self, size: int, name: str) -> None:
        self.refuse(name, f"tensor_parallel_size {size}", size > 1)

    def refuse(self, name: str, feature: str, is_asked_for: object = True) -> None:
        """Raise `ModelError` if a feature that only native models have is asked for."""
        if is_asked_for:
            raise ModelError(
                f"model {name!r} runs through transformers' {self.class_name}, and {feature} "
                "needs a native model"
            )


def how_it_runs(model: ModelSpec) -> str:
    """Say which way a model runs, and where its logits have the same bits in any batch."""
    if not isinstance(model, GenericSpec):
        return "native; the same bits in any batch on the CPU, and on a GPU with batch_invariant"
    bits = "the same bits in any batch on the CPU, but not on a GPU"
    if model.batch_dependent:
        bits = f"its last bits may vary with the batch, in {', '.join(model.batch_dependent)}"
    return f"through transformers' {model.class_name}; {bits}"
