"""Multi-token prediction (MTP): the layer that Qwen3.5, DeepSeek, GLM and Nemotron ship.

A checkpoint may have one such layer for each depth. Only the first is used, for all depths.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ..architectures import deepseek_v3, glm4_moe, nemotron_h, qwen3_5
from ..architectures.config import FULL, ModelConfig
from ..layers.base import Workspace
from ..layers.layer import Layer
from ..layers.linear import Linear
from ..layers.norm import RmsNorm
from ..loading.source import WeightSource
from ..spec import ModelSpec
from .base import HeadForward
from .chain import ChainHead
from .parts import DraftVocabulary, linear


@dataclass(kw_only=True)
class MtpHead(ChainHead):
    """Projects a token's normed embedding and the target's normed output to one decoder layer."""

    kind = "mtp"

    output: DraftVocabulary
    embedding_norm: RmsNorm
    hidden_norm: RmsNorm
    projection: Linear

    def load(self, source: WeightSource, workspace: Workspace) -> None:
        super().load(source, workspace)
        self._pair = workspace.scratch("head_pair", 2 * self.target_size)

    def _combine(self, previous: Tensor, forward: HeadForward) -> None:
        pair = self._pair[: len(previous)]
        self.output.embed(forward, forward.hidden)
        inputs = (forward.hidden, self.embedding_norm), (previous, self.hidden_norm)
        for (x, norm), half in zip(inputs, pair.chunk(2, 1), strict=True):
            forward.kernels.rms_norm(x, norm.weight, norm.eps, half)
        self.projection.run(pair, forward.residual, forward)


class _Names(NamedTuple):
    """The modules around the layers. `{first}` and `{last}` stand for the layers' own names."""

    embedding_norm: str
    hidden_norm: str
    projection: str
    final_norm: str


_DEEPSEEK = _Names("{first}.enorm", "{first}.hnorm", "{first}.eh_proj", "{last}.shared_head.norm")
_NEMOTRON = _DEEPSEEK._replace(final_norm="{last}.final_layernorm")
_QWEN = _Names("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")
_GGUF = _Names(
    *(f"{{first}}.nextn.{name}" for name in ("enorm", "hnorm", "eh_proj", "shared_head_norm"))
)


class _Family(NamedTuple):
    layers: Callable[[ModelConfig, int], tuple[Layer, ...]]  # given the first one's number
    names: _Names
    # Whether safetensors keep the head under `mtp.`. If not, it is numbered after the last layer.
    apart: bool


_QWEN_FAMILY = _Family(lambda config, at: (qwen3_5.layer(config, at, FULL),), _QWEN, True)
_LATENT = _Family(lambda config, at: (deepseek_v3.layer(config, at, "sparse"),), _DEEPSEEK, False)
FAMILIES = {
    "qwen3_next": _QWEN_FAMILY,
    "qwen3_5_text": _QWEN_FAMILY,
    "qwen3_5_moe_text": _QWEN_FAMILY,
    "deepseek_v3": _LATENT,
    "glm4_moe_lite": _LATENT,
    "glm4_moe": _Family(lambda config, at: (glm4_moe.layer(config, at),), _DEEPSEEK, False),
    "nemotron_h": _Family(nemotron_h.mtp_layers, _NEMOTRON, True),
}


def describe(config: ModelConfig, target: ModelSpec, gguf: bool) -> MtpHead:
    """Describe the head that a checkpoint of one of the `FAMILIES` would have."""
    family = FAMILIES[config.text.model_type]
    first = 0 if family.apart and not gguf else len(target.layers)
    layers = family.layers(config, first)
    places = {"first": f"layers.{first}", "last": f"layers.{first + len(layers) - 1}"}
    names = _Names(*(name.format(**places) for name in (_GGUF if gguf else family.names)))
    size = target.hidden_size

    def norm(name: str) -> RmsNorm:
        return RmsNorm(name, size, target.final_norm.eps, target.final_norm.offset)

    return MtpHead(
        layers=layers,
        final_norm=norm(names.final_norm),
        target_size=size,
        output=DraftVocabulary(target.vocabulary, size),
        embedding_norm=norm(names.embedding_norm),
        hidden_norm=norm(names.hidden_norm),
        projection=linear(names.projection, 2 * size, size),
    )
