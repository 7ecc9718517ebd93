"""Parsers for any tool format, on a byte-level tokenizer that may have tokens for its markers."""

import re
from dataclasses import dataclass, field
from functools import cache

from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from prefixserve.router.frontend.conversation import Function, ToolUse
from prefixserve.router.frontend.events import CallArguments, CallStart, Reasoning, Text
from prefixserve.router.frontend.templates.tokenizer import Tokenizer
from prefixserve.router.frontend.tools.dialect import Dialect
from prefixserve.router.frontend.tools.formats import FORMATS
from prefixserve.router.frontend.tools.parsing import ChoiceParser
from prefixserve.router.frontend.tools.reasoning import Thinking

# What the families' own tokenizers have a token for.
TOKEN = re.compile(
    r"｜DSML｜|<｜[^D<>]+｜>|<\|[^<>]+>|<[a-z_]+\|>|\[/?[A-Z_]+\]"
    r"|</?(?:minimax:)?(?:tool_call|think|arg_key|arg_value)>"
)


def tokens_of(name):
    form = FORMATS[name]
    blocks = [text for block in form.blocks for text in (block.opener, block.closer)]
    return sorted(set(TOKEN.findall(" ".join([*form.syntax.markup, *blocks, *form.stops]))))


def byte_tokenizer(special=()):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Backend(models.BPE({byte: at for at, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>", *special])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


@cache
def dialect_of(name, has_tokens=False, closer=None):
    """`closer` chooses among the format's blocks of reasoning."""
    tokenizer = Tokenizer(byte_tokenizer(tokens_of(name) if has_tokens else ()))
    return Dialect(FORMATS[name], tokenizer, closer or FORMATS[name].blocks[0].closer)


def parser_for(name, functions, thinking=Thinking.OVER, parallel=True, enforced=False, **dialect):
    use = None
    if functions:
        use = ToolUse([Function(**each) for each in functions], False, parallel, enforced)
    return ChoiceParser(dialect_of(name, **dialect), thinking, use)


@dataclass
class Read:
    content: str = ""
    reasoning: str = ""
    calls: list = field(default_factory=list)
    finish: str = ""
    ids: list = field(default_factory=list, compare=False)


def read(parser, pieces, finish="stop", token_ids=()):
    events = parser.feed("", token_ids, None)
    for piece in pieces:
        events += parser.feed(piece, (), None)
    return added_up(events + parser.feed("", (), finish))


def added_up(events):
    result, names, arguments = Read(), [], []
    for event in events:
        if isinstance(event, Text):
            result.content += event.text
        elif isinstance(event, Reasoning):
            result.reasoning += event.text
        elif isinstance(event, CallStart):
            assert event.index == len(names)
            names.append(event.name)
            result.ids.append(event.id)
            arguments.append([])
        elif isinstance(event, CallArguments):
            arguments[event.index].append(event.text)
        else:
            result.finish = event.reason
    result.calls = list(zip(names, map("".join, arguments), strict=True))
    return result
