"""How a checkpoint is meant to be used, as its sentence-transformers files lay down."""

from dataclasses import dataclass
from pathlib import Path

from ..checkpoint import Checkpoint, ModelError, read_json
from ..loading.safetensors import SafetensorsFiles, tensor_names
from ..tensor_names import refuse_mismatch
from .families import family_of
from .head import Dense, Head, normalize
from .modules import activation, dense, dense_activation, poolings, read_modules
from .pairs import PairPrompt, answer_weight


class Usage:
    """What the small JSON files say. It refuses what cannot be served, and reads no weights."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.family = checkpoint, family_of(checkpoint)
        self.general = _optional(checkpoint.folder / "config_sentence_transformers.json")
        self.text = _optional(checkpoint.folder / "sentence_bert_config.json")
        self.modules = modules = read_modules(checkpoint)
        heads = [n.rpartition("For")[2] for n in checkpoint.raw_config.get("architectures") or ()]
        if not modules:  # with modules, its author has chosen to pool it
            _refuse_unserved_heads(checkpoint, heads)
        self.classifies = not modules and "SequenceClassification" in heads
        judges = "CausalLM" in heads and self.family.may_generate(checkpoint)
        self.judges = modules[0].kind == "LogitScore" if modules else judges  # says yes or no
        self.reranks = self.classifies or self.judges
        pooled = bool(modules) and not self.judges
        self.poolings = poolings(modules[0]) if pooled else ["mean"]
        self.pools_prompt = not pooled or modules[0].config.get("include_prompt", True)
        self.prompt = self.prompts.get(self.general.get("default_prompt_name", ""), "")
        self._check()

    def check_tensor_names(self) -> None:
        """Reads only headers or the index, so the weights need not have been downloaded."""
        self.family.check_tensor_names(self.checkpoint)
        if self.classifies:
            head = {
                f"{name}.{part}" for name in self.family.classifier for part in ("weight", "bias")
            }
            refuse_mismatch(self.checkpoint, head - tensor_names(self.checkpoint), unread=())

    @property
    def prompts(self) -> dict[str, str]:
        """As in sentence-transformers, every model has one for queries and one for documents."""
        own = {name: text or "" for name, text in (self.general.get("prompts") or {}).items()}
        document = own.get("document") or own.get("passage") or own.get("corpus") or ""
        return {"query": "", "document": document} | own

    @property
    def max_tokens(self) -> int:
        positions = self.family.most_tokens(self.checkpoint)
        tokenizer = _optional(self.checkpoint.folder / "tokenizer_config.json")
        stated = self.text.get("max_seq_length") or tokenizer.get("model_max_length")
        return int(min(stated or tokenizer.get("max_len") or positions, positions))

    def _check(self) -> None:
        name = f"encoder {self.checkpoint.name!r}"
        if self.classifies and not self.family.classifier:
            raise ModelError(
                f"{name} has the head SequenceClassification; this family reranks as a CausalLM"
            )
        if self.classifies and (labels := self.checkpoint.config.num_labels) != 1:
            raise ModelError(f"{name} classifies into {labels} labels; a reranker has 1")
        if self.judges and not self.family.may_generate(self.checkpoint):
            raise ModelError(f"{name} has the module LogitScore, which needs a CausalLM")
        if not self.judges and "message" in self.text.get("modality_config", ()):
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
    reranks: bool
    max_tokens: int
    lower_case: bool
    prompt: str  # goes before every text or before the query, or is the default instruction
    prompts: dict[str, str]  # those that a request may choose in its place
    pools_prompt: bool
    pair_prompt: PairPrompt | None  # of a language model that reranks
    head: Head


def read_recipe(checkpoint: Checkpoint) -> Recipe:
    """Without such files, a classifier or a language model reranks, and any other is pooled."""
    usage = Usage(checkpoint)
    usage.check_tensor_names()
    options = (usage.text.get("processing_kwargs") or {}).get("chat_template") or {}
    return Recipe(
        reranks=usage.reranks,
        max_tokens=usage.max_tokens,
        lower_case=bool(usage.text.get("do_lower_case")),
        prompt=usage.prompt,
        prompts=usage.prompts,
        pools_prompt=usage.pools_prompt,
        pair_prompt=PairPrompt.of(checkpoint, **options) if usage.judges else None,
        head=(_judge if usage.judges else _scorer if usage.classifies else _embedder)(usage),
    )


def _refuse_unserved_heads(checkpoint: Checkpoint, heads: list[str]) -> None:
    """Such a model would otherwise be served as an embedder, without the head that it is for."""
    for head in heads:
        if head in ("TokenClassification", "QuestionAnswering", "MultipleChoice"):
            raise ModelError(
                f"encoder {checkpoint.name!r} has the head {head}, which is not supported; "
                "encoders embed or rerank"
            )


def _optional(path: Path) -> dict:
    return read_json(path) if path.is_file() else {}


def _embedder(usage: Usage) -> Head:
    dimensions = len(usage.poolings) * usage.checkpoint.config.hidden_size
    steps = [dense(each) if each.kind == "Dense" else normalize for each in usage.modules[1:]]
    for step in steps:
        if isinstance(step, Dense):
            dimensions = len(step.weight)
    return Head(usage.poolings, steps, dimensions)


def _scorer(usage: Usage) -> Head:
    files = SafetensorsFiles(usage.checkpoint)
    steps = [
        Dense(
            files.tensor(f"{name}.weight").double(),
            files.tensor(f"{name}.bias").double(),
            activation(kind),
        )
        for name, kind in zip(usage.family.classifier, ("Tanh", _last_step(usage)), strict=True)
    ]
    return Head(["cls"], steps, dimensions=1)


def _judge(usage: Usage) -> Head:
    weight = answer_weight(usage.checkpoint, usage.modules[0].config if usage.modules else None)
    return Head(["lasttoken"], [Dense(weight, None, activation(_last_step(usage)))], dimensions=1)


def _last_step(usage: Usage) -> str:
    config = usage.checkpoint.raw_config
    return (
        usage.general.get("activation_fn")
        or config.get("sentence_transformers", {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
        or "Sigmoid"
    )
