"""The encoder for each `model_type`."""

from ..checkpoint import Checkpoint
from .base import Encoder, require
from .bert import Bert, Roberta

FAMILIES: dict[str, type[Encoder]] = {
    "bert": Bert,
    "roberta": Roberta,
    "xlm-roberta": Roberta,
    "camembert": Roberta,
}


def is_encoder(checkpoint: Checkpoint) -> bool:
    """Whether it is meant to embed or rerank, and not to generate."""
    listed = checkpoint.raw_config.get("model_type") in FAMILIES
    return listed or (checkpoint.folder / "modules.json").is_file()


def family_of(checkpoint: Checkpoint) -> type[Encoder]:
    require(checkpoint, "model_type", None, list(FAMILIES))
    family = FAMILIES[checkpoint.raw_config["model_type"]]
    family.check(checkpoint)
    return family
