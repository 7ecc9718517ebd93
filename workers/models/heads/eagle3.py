"""EAGLE-3: a layer that attends from a token's embedding beside features of three target layers."""

from dataclasses import dataclass, replace

from torch import Tensor

from ..architectures import parts
from ..layers.base import Forward, Workspace
from ..layers.layer import Branch, Layer
from ..layers.linear import Linear
from ..layers.mixers.attention import Attention
from ..layers.norm import RmsNorm
from ..loading.source import WeightSource
from .base import HeadForward
from .chain import ChainHead
from .formats import HeadConfig
from .parts import DraftVocabulary, linear

_PAIR = "head_pair"  # the buffer of normed embeddings and normed features, side by side


class _PairAttention(Attention):
    """Attention whose input is the pair buffer."""

    def load(self, source: WeightSource, workspace: Workspace) -> None:
        super().load(source, workspace)
        self._pair = workspace.scratch(_PAIR, self.qkv.inputs)

    def _project(self, x: Tensor, projected: Tensor, forward: Forward) -> None:
        super()._project(self._pair[: len(x)], projected, forward)


class _PairBranch(Branch):
    """The first branch, whose input the head has already normed."""

    def run(self, forward: Forward) -> None:
        self.sublayer.run(forward.hidden, forward)
        forward.residual_pending = True


@dataclass(kw_only=True)
class Eagle3Head(ChainHead):
    kind = "eagle3"

    output: DraftVocabulary
    # Before `merge`, one norm covers all the tapped states, or each has its own, or there is none.
    tap_norms: tuple[RmsNorm, ...]
    merge: Linear
    hidden_norm: RmsNorm
    norm_before_residual: bool  # whether the residual starts from the normed features
    norm_output: bool  # whether the next pass reads the output after the final norm

    @property
    def tail_width(self) -> int:
        return self.final_norm.size

    def load(self, source: WeightSource, workspace: Workspace) -> None:
        super().load(source, workspace)
        self._features = workspace.scratch("head_features", self.tail_width)
        self._pair = workspace.scratch(_PAIR, 2 * self.tail_width)

    def features(self, target_hidden: Tensor) -> Tensor:
        return self._features[: len(target_hidden)]

    def store(self, forward: HeadForward) -> None:
        tapped = self.tapped[: len(forward.hidden)]
        for index, norm in enumerate(self.tap_norms):
            norm.run(tapped[:, index * norm.size : (index + 1) * norm.size], forward)
        self.merge.run(tapped, self.features(forward.target_hidden), forward)
        super().store(forward)

    def _combine(self, previous: Tensor, forward: HeadForward) -> None:
        kernels = forward.kernels
        embedded, normed = self._attention_input(forward).chunk(2, 1)
        norm = self.layers[0].branches[0].norm
        self.output.embed(forward, forward.hidden)
        kernels.rms_norm(forward.hidden, norm.weight, norm.eps, embedded)
        kernels.rms_norm(previous, self.hidden_norm.weight, self.hidden_norm.eps, normed)
        kernels.add_scaled(normed if self.norm_before_residual else previous, 1, forward.residual)

    def _attention_input(self, forward: HeadForward) -> Tensor:
        return self._pair[: len(forward.hidden)]

    def _feed_back(self, forward: HeadForward, out: Tensor) -> None:
        forward.kernels.add_scaled(forward.hidden if self.norm_output else forward.residual, 1, out)


def describe(config: HeadConfig) -> Eagle3Head:
    layer_config, target = config.layers, config.target
    size, eps = layer_config.text.hidden_size, layer_config.text.rms_norm_eps
    depth = len(target.layers)
    taps = config.taps(default=(2, depth // 2, depth - 3))
    tapped_size = len(taps) * target.hidden_size
    config.refuse("parallel_drafting")
    config.require("use_aux_hidden_state", True)

    first, *others = config.decoder_layers()
    attending, feeding_forward = first.branches
    attention = attending.sublayer
    assert isinstance(attention, Attention)
    outputs = {name.rpartition(".")[2]: count for name, count in attention.qkv.outputs.items()}
    wide = _PairAttention.like(attention, qkv=Linear("layers.0.self_attn", 2 * size, **outputs))
    tap_norms: tuple[RmsNorm, ...] = ()
    if config.get("norm_before_fc"):
        config.refuse("fc_norm")
        tap_norms = (RmsNorm("input_norm", tapped_size, eps),)
    elif config.get("fc_norm"):
        like = RmsNorm("", target.hidden_size, eps)
        tap_norms = tuple(replace(like, name=f"fc_norm.{index}") for index in range(len(taps)))
    return Eagle3Head(
        layers=(Layer(_PairBranch(attending.norm, wide), feeding_forward), *others),
        final_norm=parts.norm(layer_config, "norm"),
        target_size=target.hidden_size,
        taps=taps,
        output=config.vocabulary(),
        tap_norms=tap_norms,
        merge=linear("fc", tapped_size, size),
        hidden_norm=parts.norm(layer_config, "layers.0.hidden_norm"),
        norm_before_residual=bool(config.get("norm_before_residual")),
        norm_output=bool(config.get("norm_output")),
    )
