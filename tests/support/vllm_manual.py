"""The lists at the end of docs/vllm.md. Run this file to write them anew."""

from pathlib import Path

from prefixserve import SamplingParams
from prefixserve.deploy.cli.flag_command import flags_by_meaning
from prefixserve.deploy.cli.flags import SHORT_FLAGS
from prefixserve.deploy.llm.unsupported import UNSUPPORTED_METHODS
from prefixserve.router.api.openai.chat import ChatBody
from prefixserve.router.api.openai.completions import CompletionBody
from prefixserve.router.api.openai.pooling.embeddings import EmbeddingsBody
from prefixserve.router.api.openai.pooling.rerank import RerankBody
from prefixserve.router.frontend.options.options import StructuredOutputs
from prefixserve.router.frontend.options.unsupported import unsupported_fields

PAGE = Path(__file__).parents[2] / "docs" / "vllm.md"
MARKER = "<!-- The rest is written by `python tests/support/vllm_manual.py`, from the code. -->"
SHAPES = {
    "chat": ChatBody,
    "completions": CompletionBody,
    "embeddings": EmbeddingsBody,
    "rerank": RerankBody,
    "`structured_outputs`": StructuredOutputs,
    "`SamplingParams`": SamplingParams,
}
FLAG_TABLES = {
    "works": ("Flag", "[Key](configuration.md) that it sets"),
    "has no effect": ("Flag that gets a note", "Why it has no effect"),
    "is refused": ("Flag that is refused", "What to do instead"),
}


def _code(names):
    return ", ".join(f"`{name}`" for name in names)


def _table(head, rows):
    lines = [f"| {' | '.join(row)} |" for row in (head, *rows)]
    return "\n".join([lines[0], "|---" * len(head) + "|", *lines[1:]])


def _flags():
    yield "## Flags"
    yield (
        f"The short forms are {_code(SHORT_FLAGS)}. A switch has a `--no-` form, a JSON value may "
        "be given member by member as `--flag.member VALUE`, and the start of a name will do if it "
        "is unique. A flag that is not listed is refused."
    )
    for status, head in FLAG_TABLES.items():
        groups = flags_by_meaning(status).items()
        yield _table(head, [(_code(flags), meaning) for meaning, flags in groups])


def _fields():
    yield "## Request fields"
    yield "These get an error, unless their value is null, false, zero, empty or vLLM's default."
    places = {}
    for place, shape in SHAPES.items():
        for name, reason in unsupported_fields(shape).items():
            places.setdefault((name, reason), []).append(place)
    rows = [(f"`{name}`", ", ".join(where), why) for (name, why), where in sorted(places.items())]
    yield _table(("Field", "Of", "Reason"), rows)
    fields = ChatBody.model_fields.items()
    unused = [name for name, field in fields if "no effect" in (field.description or "")]
    yield f"These are accepted in a chat, and have no effect: {_code(unused)}."


def _methods():
    yield "## Methods of `LLM`"
    rows = [(f"`{name}`", reason) for name, reason in UNSUPPORTED_METHODS.items()]
    yield _table(("Absent", "Reason"), rows)


def page():
    written = PAGE.read_text().partition(MARKER)[0]
    return "\n\n".join([written + MARKER, *_flags(), *_fields(), *_methods()]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
