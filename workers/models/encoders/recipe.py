"""Reads how an encoder is meant to be used, as its sentence-transformers files lay down."""

from dataclasses import dataclass
from pathlib import Path

from ..checkpoint import Checkpoint, ModelError, read_json
from ..loading.safetensors import SafetensorsFiles, tensor_names
from ..tensor_names import refuse_mismatch
from .families import family_of
from .head import Dense, Head, normalize
from .modules import (
    activation,
    check_dense_tensor_names,
    dense,
    dense_activation,
    poolings,
    read_modules,
)
from .pairs import PairPrompt, answer_token_ids, answer_weight, output_weight_name


class EncoderConfig:
    """What an encoder's JSON files say about its task, prompts, pooling and length.

    Building it refuses what cannot be served, and reads no weights.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.family = family_of(checkpoint)
        self.model_config = _read_optional_json(
            checkpoint.folder / "config_sentence_transformers.json"
        )
        self.transformer_config = _read_optional_json(
            checkpoint.folder / "sentence_bert_config.json"
        )
        self.modules = read_modules(checkpoint)
        # A reranker either has a classification head, or is a language model that says yes or no.
        if self.modules:  # the modules decide, whatever head the config names
            self.classifies = False
            self.answers_yes_or_no = self.modules[0].kind == "LogitScore"
        else:
            architectures = checkpoint.raw_config.get("architectures") or ()
            heads = [name.rpartition("For")[2] for name in architectures]
            _refuse_unserved_heads(checkpoint, heads)
            self.classifies = "SequenceClassification" in heads
            self.answers_yes_or_no = "CausalLM" in heads and self.family.may_generate(checkpoint)
        self.reranks = self.classifies or self.answers_yes_or_no
        self.poolings = ["mean"]
        self.pools_prompt = True
        if self.modules and not self.answers_yes_or_no:
            self.poolings = poolings(self.modules[0])
            self.pools_prompt = self.modules[0].config.get("include_prompt", True)
        self.prompt = self.prompts.get(self.model_config.get("default_prompt_name", ""), "")
        self._refuse_unsupported()

    def check_tensor_names(self) -> None:
        """Refuse a checkpoint whose tensors are not those that the encoder and its head read.

        This reads only headers or the index, so the weights need not have been downloaded.
        """
        checkpoint = self.checkpoint
        self.family.check_tensor_names(checkpoint)
        if self.classifies:
            head = {
                f"{name}.{part}" for name in self.family.classifier for part in ("weight", "bias")
            }
            refuse_mismatch(checkpoint, head - tensor_names(checkpoint), unread=())
        if self.answers_yes_or_no:
            output_weight_name(checkpoint, tensor_names(checkpoint))
        for module in self.modules:
            if module.kind == "Dense":
                check_dense_tensor_names(checkpoint, module)

    def check_can_load(self) -> None:
        """Raise what `read_recipe` would raise, as far as that shows without the weights."""
        self.check_tensor_names()
        if self.reranks:
            activation(_score_activation(self))
        if self.answers_yes_or_no:
            self.pair_prompt()
            self.answer_token_ids()

    def pair_prompt(self) -> PairPrompt:
        """Return the prompt in which a language model is shown a query and a document."""
        processing = self.transformer_config.get("processing_kwargs") or {}
        return PairPrompt.of(self.checkpoint, **(processing.get("chat_template") or {}))

    def answer_token_ids(self) -> tuple[int, int | None]:
        """Return the ids with which a language model answers yes and no."""
        logit_score = self.modules[0].config if self.modules else None
        return answer_token_ids(self.checkpoint, logit_score)

    @property
    def prompts(self) -> dict[str, str]:
        """The prompts by name. As in sentence-transformers, `query` and `document` always exist."""
        listed = {
            name: text or "" for name, text in (self.model_config.get("prompts") or {}).items()
        }
        document = listed.get("document") or listed.get("passage") or listed.get("corpus") or ""
        return {"query": "", "document": document} | listed

    @property
    def max_tokens(self) -> int:
        """The longest input: the length that the files state, up to the model's positions."""
        positions = self.family.max_positions(self.checkpoint)
        tokenizer = _read_optional_json(self.checkpoint.folder / "tokenizer_config.json")
        stated = self.transformer_config.get("max_seq_length") or tokenizer.get("model_max_length")
        return int(min(stated or tokenizer.get("max_len") or positions, positions))

    def _refuse_unsupported(self) -> None:
        name = f"encoder {self.checkpoint.name!r}"
        if self.classifies and not self.family.classifier:
            raise ModelError(
                f"{name} has the head SequenceClassification; this family reranks as a CausalLM"
            )
        if self.classifies and (labels := self.checkpoint.config.num_labels) != 1:
            raise ModelError(f"{name} classifies into {labels} labels; a reranker has 1")
        if self.answers_yes_or_no and not self.family.may_generate(self.checkpoint):
            raise ModelError(f"{name} has the module LogitScore, which needs a CausalLM")
        modalities = self.transformer_config.get("modality_config", ())
        if not self.answers_yes_or_no and "message" in modalities:
            raise ModelError(
                f"{name} has `message` in its modality_config; a chat template round an "
                "embedder's inputs is unsupported"
            )
        if self.prompt and not self.pools_prompt:
            raise ModelError(
                f"{name} leaves the default prompt out of pooling, which is unsupported"
            )
        for module in self.modules:
            if module.kind == "Dense":
                dense_activation(module)


@dataclass(frozen=True)
class Recipe:
    """All that surrounds an encoder's forward pass: how inputs are prepared, and the head."""

    reranks: bool
    max_tokens: int
    lower_case: bool
    # The default prompt. It goes before every text or before the query. For a language model that
    # reranks, it is the default instruction.
    prompt: str
    prompts: dict[str, str]  # the prompts that a request may choose by name
    pools_prompt: bool  # whether the prompt's tokens are included in pooling
    pair_prompt: PairPrompt | None  # set for a language model that reranks
    head: Head


def read_recipe(checkpoint: Checkpoint) -> Recipe:
    """Check the checkpoint's tensor names, load its head, and return its recipe.

    Without sentence-transformers files, a classifier or a language model reranks, and any other
    model embeds by mean pooling.
    """
    config = EncoderConfig(checkpoint)
    config.check_tensor_names()
    pair_prompt = None
    if config.answers_yes_or_no:
        pair_prompt = config.pair_prompt()
        head = _yes_or_no_head(config)
    elif config.classifies:
        head = _classifier_head(config)
    else:
        head = _embedding_head(config)
    return Recipe(
        reranks=config.reranks,
        max_tokens=config.max_tokens,
        lower_case=bool(config.transformer_config.get("do_lower_case")),
        prompt=config.prompt,
        prompts=config.prompts,
        pools_prompt=config.pools_prompt,
        pair_prompt=pair_prompt,
        head=head,
    )


def _refuse_unserved_heads(checkpoint: Checkpoint, heads: list[str]) -> None:
    """Refuse a task head that is not served, or the model would silently become an embedder."""
    for head in heads:
        if head in ("TokenClassification", "QuestionAnswering", "MultipleChoice"):
            raise ModelError(
                f"encoder {checkpoint.name!r} has the head {head}, which is not supported; "
                "encoders embed or rerank"
            )


def _read_optional_json(path: Path) -> dict:
    return read_json(path) if path.is_file() else {}


def _embedding_head(config: EncoderConfig) -> Head:
    dimensions = len(config.poolings) * config.checkpoint.config.hidden_size
    steps = [
        dense(module) if module.kind == "Dense" else normalize for module in config.modules[1:]
    ]
    for step in steps:
        if isinstance(step, Dense):
            dimensions = len(step.weight)
    return Head(config.poolings, steps, dimensions)


def _classifier_head(config: EncoderConfig) -> Head:
    files = SafetensorsFiles(config.checkpoint)
    steps = [
        Dense(
            files.tensor(f"{name}.weight").double(),
            files.tensor(f"{name}.bias").double(),
            activation(kind),
        )
        for name, kind in zip(
            config.family.classifier, ("Tanh", _score_activation(config)), strict=True
        )
    ]
    return Head(["cls"], steps, dimensions=1)


def _yes_or_no_head(config: EncoderConfig) -> Head:
    weight = answer_weight(config.checkpoint, *config.answer_token_ids())
    return Head(
        ["lasttoken"], [Dense(weight, None, activation(_score_activation(config)))], dimensions=1
    )


def _score_activation(config: EncoderConfig) -> str:
    """Return the name of the activation that turns a reranker's logit into its score."""
    raw_config = config.checkpoint.raw_config
    return (
        config.model_config.get("activation_fn")
        or raw_config.get("sentence_transformers", {}).get("activation_fn")
        or raw_config.get("sbert_ce_default_activation_function")
        or "Sigmoid"
    )
