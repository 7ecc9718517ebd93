"""What llama.cpp's converter does to each architecture's tensors, to be undone."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Conventions:
    pairs_neighbours: bool = False  # it reorders the rows of queries and keys to rotate so
    norm_offset: float = 0.0  # that it adds to each norm's weight
    names: Mapping[str, str] = field(default_factory=dict)  # within a layer, where `gguf` errs


CONVENTIONS = {
    "llama": Conventions(pairs_neighbours=True),
    "granite": Conventions(pairs_neighbours=True),
    "granitemoe": Conventions(pairs_neighbours=True),
    "gemma3": Conventions(
        norm_offset=1.0, names={"post_attention_layernorm": "post_attention_norm"}
    ),
}
