"""Reads how an encoder is meant to be used, as its sentence-transformers files lay down."""

from dataclasses import dataclass
from pathlib import Path

import transformers

from ...common.protocol.encoding import ModelTask
from ..checkpoint import Checkpoint, ModelError, read_json
from ..loading.safetensors import tensor_names
from . import classifiers
from .base import ClassifierSpec
from .decoders import DecoderEncoder
from .families import family_of
from .head import Dense, Head, Step, identity, normalize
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
        self.task = self._task()
        self.classifier: ClassifierSpec | None = None
        if self.task in ("classify", "token_classify"):
            self.classifier = self.family.classifier(checkpoint, self.task == "token_classify")
        # A reranker is a language model that says yes or no, or a classifier with one label.
        self.answers_yes_or_no = self.task == "score"
        self.reranks = self.answers_yes_or_no or (
            self.task == "classify"
            and self.family.classifies_pairs
            and checkpoint.config.num_labels == 1
        )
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
        if self.classifier:
            classifiers.check_head_tensor_names(checkpoint, self.classifier)
        if self.answers_yes_or_no:
            output_weight_name(checkpoint, tensor_names(checkpoint))
        for module in self.modules:
            if module.kind == "Dense":
                check_dense_tensor_names(checkpoint, module)

    def check_can_load(self) -> None:
        """Raise what `read_recipe` would raise, as far as that shows without the weights."""
        self.check_tensor_names()
        _final_steps(self)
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

    @property
    def use(self) -> str:
        """What the model is for, in words."""
        uses = {"classify": "classification", "token_classify": "token classification"}
        return "reranking" if self.reranks else uses.get(self.task, "embedding")

    def _task(self) -> ModelTask:
        checkpoint = self.checkpoint
        if self.modules:  # the modules decide, whatever head the config names
            return "score" if self.modules[0].kind == "LogitScore" else "embed"
        architectures = checkpoint.raw_config.get("architectures") or ()
        heads = [name.rpartition("For")[2] for name in architectures]
        # A head that is not served is refused, or the model would silently become an embedder.
        for name, head in zip(architectures, heads, strict=True):
            may_differ = self.family is DecoderEncoder or head.endswith("Classification")
            is_foreign = may_differ and name not in dir(transformers)
            if is_foreign or head in ("QuestionAnswering", "MultipleChoice"):
                raise ModelError(
                    f"encoder {checkpoint.name!r} has the architecture {name}, which is not "
                    "supported; encoders embed, rerank or classify with transformers' own heads"
                )
        if "SequenceClassification" in heads:
            return "classify"
        if "TokenClassification" in heads:
            return "token_classify"
        return "score" if "CausalLM" in heads and self.family.may_generate(checkpoint) else "embed"

    def _refuse_unsupported(self) -> None:
        name = f"encoder {self.checkpoint.name!r}"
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
    task: ModelTask
    labels: tuple[str, ...]  # a classifier's
    # What follows the head: by default, if a request asks for the activation, and for a pair.
    default_step: Step
    activation_step: Step
    pair_step: Step


def read_recipe(checkpoint: Checkpoint) -> Recipe:
    """Check the checkpoint's tensor names, load its head, and return its recipe.

    Without sentence-transformers files, a model with a classification head classifies, a language
    model reranks, and any other model embeds by mean pooling.
    """
    config = EncoderConfig(checkpoint)
    config.check_tensor_names()
    pair_prompt = None
    if config.answers_yes_or_no:
        pair_prompt = config.pair_prompt()
        head = _yes_or_no_head(config)
    elif config.classifier:
        head = classifiers.load_head(checkpoint, config.classifier)
    else:
        head = _embedding_head(config)
    default_step, activation_step, pair_step = _final_steps(config)
    return Recipe(
        reranks=config.reranks,
        max_tokens=config.max_tokens,
        lower_case=bool(config.transformer_config.get("do_lower_case")),
        prompt=config.prompt,
        prompts=config.prompts,
        pools_prompt=config.pools_prompt,
        pair_prompt=pair_prompt,
        head=head,
        task=config.task,
        labels=classifiers.labels(checkpoint) if config.classifier else (),
        default_step=default_step,
        activation_step=activation_step,
        pair_step=pair_step,
    )


def _read_optional_json(path: Path) -> dict:
    return read_json(path) if path.is_file() else {}


def _embedding_head(config: EncoderConfig) -> Head:
    dimensions = len(config.poolings) * config.checkpoint.config.hidden_size
    modules = config.modules[1 : -1 if _normalizes(config) else None]
    steps = [dense(module) if module.kind == "Dense" else normalize for module in modules]
    for step in steps:
        if isinstance(step, Dense):
            dimensions = len(step.weight)
    return Head(config.poolings, steps, dimensions)


def _normalizes(config: EncoderConfig) -> bool:
    return bool(config.modules) and config.modules[-1].kind == "Normalize"


def _yes_or_no_head(config: EncoderConfig) -> Head:
    weight = answer_weight(config.checkpoint, *config.answer_token_ids())
    return Head(["lasttoken"], [Dense(weight, None)], dimensions=1)


def _final_steps(config: EncoderConfig) -> tuple[Step, Step, Step]:
    """Return a recipe's `default_step`, `activation_step` and `pair_step`."""
    if config.task == "embed":
        return normalize if _normalizes(config) else identity, normalize, identity
    raw_config = config.checkpoint.raw_config
    named = (
        config.model_config.get("activation_fn")
        or raw_config.get("sentence_transformers", {}).get("activation_fn")
        or raw_config.get("sbert_ce_default_activation_function")
    )
    probabilities = classifiers.probability_function(config.checkpoint, named)
    return probabilities, probabilities, activation(named or "Sigmoid")
