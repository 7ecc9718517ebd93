"""How a language model that reranks is shown a query and a document, and how it answers."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

from jinja2 import TemplateError
from torch import Tensor

from ..checkpoint import Checkpoint, ModelError
from ..loading.safetensors import SafetensorsFiles
from ..tensor_names import refuse_mismatch

# Placeholders that are rendered in place of the texts. The spaces at their ends show whether a
# template would trim what it is given.
_PLACEHOLDERS = {role: f" \0{role}\0 " for role in ("system", "query", "document")}
_QWEN_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
_QWEN_PROMPT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: {system}\n<Query>: {query}\n<Document>: {document}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


@dataclass(frozen=True)
class PairPrompt:
    """A reranker's prompt: an opening, the query, `between`, the document and `closing`."""

    plain: str  # the opening when there is no instruction
    instructed: tuple[str, ...]  # the opening's pieces, which an instruction joins
    between: str
    closing: str

    @classmethod
    def of(cls, checkpoint: Checkpoint, **options: object) -> Self:
        """Take the prompt from a chat template that has the roles `query` and `document`.

        A Qwen3 model without such a template gets Qwen3-Reranker's prompt.
        """
        plain = _render(checkpoint, ("query", "document"), options)
        if _PLACEHOLDERS["document"].strip() in plain and _PLACEHOLDERS["query"].strip() in plain:
            instructed = _render(checkpoint, tuple(_PLACEHOLDERS), options)
        elif checkpoint.raw_config["model_type"] == "qwen3":
            plain = _QWEN_PROMPT.format_map(_PLACEHOLDERS | {"system": _QWEN_INSTRUCTION})
            instructed = _QWEN_PROMPT.format_map(_PLACEHOLDERS)
        else:
            instructed = ""
        parts = re.fullmatch(
            "([^\0]*){query}([^\0]*){document}([^\0]*)".format_map(_PLACEHOLDERS), plain
        )
        if parts is None:
            raise ModelError(
                f"encoder {checkpoint.name!r} is a language model, and to rerank it needs a chat "
                "template that shows the role query and then the role document, each unchanged"
            )
        opening = instructed.partition(_PLACEHOLDERS["query"])[0].split(_PLACEHOLDERS["system"])
        return cls(parts[1], tuple(opening), parts[2], parts[3])

    @property
    def takes_instruction(self) -> bool:
        return len(self.instructed) > 1

    def opening(self, instruction: str) -> str:
        return instruction.join(self.instructed) if instruction else self.plain


def _render(checkpoint: Checkpoint, roles: tuple[str, ...], options: dict) -> str:
    """Render the chat template with a placeholder for each role, or return "" if it cannot."""
    if not checkpoint.tokenizer.chat_template:
        return ""
    messages = [{"role": role, "content": _PLACEHOLDERS[role]} for role in roles]
    try:
        return str(checkpoint.tokenizer.apply_chat_template(messages, tokenize=False, **options))
    except TemplateError:  # a template for ordinary chats may reject these roles
        return ""


def answer_token_ids(checkpoint: Checkpoint, config: dict | None) -> tuple[int, int | None]:
    """Return the ids of the answers yes and no. `config` is that of a LogitScore module, if any."""
    if config is not None:
        return config["true_token_id"], config.get("false_token_id")
    vocabulary = checkpoint.tokenizer.get_vocab()
    if not {"yes", "no"} <= vocabulary.keys():
        raise ModelError(f"encoder {checkpoint.name!r} needs the tokens yes and no to rerank")
    return vocabulary["yes"], vocabulary["no"]


def output_weight_name(checkpoint: Checkpoint, stored: Collection[str]) -> str:
    """Return which of the `stored` tensors is the output layer's weight.

    Raises `ModelError` if that weight is missing or quantised.
    """
    module = "lm_head"
    has_lm_head = any(name.startswith("lm_head.") for name in stored)
    if checkpoint.config.tie_word_embeddings and not has_lm_head:
        modules = (name.rpartition(".")[0] for name in stored)
        module = next((name for name in modules if name.endswith("embed_tokens")), module)
    if any(name.startswith((f"{module}.weight_", f"{module}.qweight")) for name in stored):
        raise ModelError(
            f"encoder {checkpoint.name!r} has a quantised {module}; a language model that reranks "
            "needs an output layer that is not quantised"
        )
    weight = f"{module}.weight"
    if weight not in stored:
        refuse_mismatch(checkpoint, missing=[weight], unread=())
    return weight


def answer_weight(checkpoint: Checkpoint, yes: int, no: int | None) -> Tensor:
    """Return the `[1, hidden size]` weight that gives the logit of `yes` minus that of `no`."""
    files = SafetensorsFiles(checkpoint)
    table = files.tensor(output_weight_name(checkpoint, files.files))
    weight = table[yes].double()
    if no is not None:
        weight = weight - table[no].double()
    return weight[None]
