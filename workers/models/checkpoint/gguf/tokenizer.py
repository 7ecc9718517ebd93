"""Builds the tokenizer that a GGUF file's metadata describes.

transformers' converter is not used: wherever it does not know the splitting rule, as for SmolLM2
and Granite, it silently splits text as GPT-2 does, which gives other tokens.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from gguf import TokenType
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from ..files import ModelError, first_line
from .file import GgufFile

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

_KEY = "tokenizer.ggml."
_TEMPLATE = "tokenizer.chat_template"
_SPACE = "▁"
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
# A file names one end token where the original model may have listed several. So any of these that
# is in the vocabulary ends a generation too.
_END_TOKENS = (
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end|>",
    "<eos>",
    "<end_of_turn>",
    "<turn|>",
    "<|tool_response>",
    "<|return|>",
    "<|call|>",
    "<|observation|>",
    "[EOS]",
    "[EOT]",
    "<end_of_utterance>",
    "<｜end▁of▁sentence｜>",
    "[e~[",
)


@dataclass(frozen=True)
class SplitRule:
    """How a byte-level BPE tokenizer splits text into words, before it applies its merges."""

    patterns: tuple[str, ...]
    ignore_merges: bool = False  # a word in the vocabulary is one token, whatever the merges say
    nfc: bool = False  # text is normalized to NFC first
    adds_bos: bool = False  # plain text gets a start token, unless the file says otherwise


_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT = r"\p{N}"
_DIGITS = r"\p{N}{1,3}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DEEPSEEK = (
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _SPACES
)


def _words(number: str, letters: str = r"\p{L}") -> str:
    """Return a pattern like GPT-4's, with these patterns for a number and for a letter."""
    return rf"{_SUFFIX}|{_LEAD}[{letters}]+|{number}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(number: str, suffix: str = "", lead: str = "", slash: str = "/") -> str:
    """Return a pattern like GPT-4o's, which also splits words where their case changes.

    Only Kimi passes `lead`. It matches Han characters, which the letters then exclude.
    """
    upper = f"[{_UPPER}&&[^\\p{{Han}}]]" if lead else _UPPER
    lower = f"[{_LOWER}&&[^\\p{{Han}}]]" if lead else _LOWER
    words = f"{_LEAD}{upper}*{lower}+{suffix}|{_LEAD}{upper}+{lower}*{suffix}"
    return rf"{lead}{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n{slash}]*|{_SPACES}"


# The rules by the values of `tokenizer.ggml.pre`.
_RULES = {
    "gpt-2 granite-docling": SplitRule((_GPT2,)),
    "smollm refact starcoder": SplitRule((_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 lfm2": SplitRule(
        (_words(_DIGITS),), ignore_merges=True, adds_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": SplitRule((_words(_DIGITS),)),
    "glm4": SplitRule((_words(_DIGITS),), ignore_merges=True),
    "qwen2 deepseek-r1-qwen": SplitRule((_words(_DIGIT),), nfc=True),
    "qwen35": SplitRule((_words(_DIGIT, r"\p{L}\p{M}"),), nfc=True),
    "tekken pixtral": SplitRule((_cased_words(_DIGIT),), ignore_merges=True, adds_bos=True),
    "gpt-4o": SplitRule((_cased_words(_DIGITS, _SUFFIX + "?"),), ignore_merges=True),
    "minimax-m2": SplitRule((_cased_words(_DIGITS, _SUFFIX + "?"),), nfc=True),
    "kimi-k2": SplitRule(
        (_cased_words(_DIGITS, _SUFFIX + "?", r"\p{Han}+|", ""),), ignore_merges=True
    ),
    "deepseek-v3": SplitRule((_DIGITS, "[\u4e00-\u9fa5\u3040-\u30ff]+", _DEEPSEEK)),
}
RULES = {name: rule for names, rule in _RULES.items() for name in names.split()}


@dataclass(frozen=True)
class _Uncopied:
    """Hands a tokenizer to transformers, whose deep copy would take longer than building it did."""

    tokenizer: Tokenizer

    def __deepcopy__(self, _memo: dict) -> Tokenizer:
        return self.tokenizer


def build_tokenizer(file: GgufFile) -> "PreTrainedTokenizerFast":
    """Return the file's tokenizer, with its special tokens and its chat template."""
    from transformers import PreTrainedTokenizerFast

    kind = file.require(_KEY + "model")
    if kind not in _BUILDERS:
        raise ModelError(
            f"{file.name} has the tokenizer {kind!r}; supported: {', '.join(_BUILDERS)}"
        )
    try:
        tokens, types = _vocabulary(file)
        backend, adds_bos = _BUILDERS[kind](file, tokens, types)
        _add_special_tokens(backend, file, tokens, types)
        ids = {role: file.metadata.get(f"{_KEY}{key}_token_id", -1) for role, key in _ROLES.items()}
        named = {
            f"{role}_token": tokens[id] for role, id in ids.items() if id in range(len(tokens))
        }
        # Gemma 4 needs its start token, but its first files said otherwise. llama.cpp overrides
        # them too.
        is_gemma4 = "gemma4" in (kind, file.architecture)
        adds_bos = is_gemma4 or file.metadata.get(_KEY + "add_bos_token", adds_bos)
        adds_bos = adds_bos and "bos_token" in named
        if adds_bos:
            start = {"id": "start", "ids": [ids["bos"]], "tokens": [named["bos_token"]]}
            backend.post_processor = processors.TemplateProcessing(
                single="start $A", special_tokens=[start]
            )
    except ModelError:
        raise
    except Exception as error:  # `tokenizers` raises nothing narrower
        raise ModelError(f"{file.name} has a damaged tokenizer: {first_line(error)}") from error
    return PreTrainedTokenizerFast(
        tokenizer_object=_Uncopied(backend),
        chat_template=_template(file),
        # Exporters strip the start token from templates, since llama.cpp adds it.
        chat_starts_with_bos=adds_bos,
        **named,
    )


def end_token_ids(file: GgufFile) -> list[int]:
    """Return the ids of all the tokens that end a generation."""
    tokens, types = _vocabulary(file)
    ids = [file.metadata.get(f"{_KEY}{role}_token_id") for role in ("eos", "eot", "eom")]
    ids += file.metadata.get(_KEY + "eos_token_ids", [])  # in Ollama's files
    marked = {tokens[id]: id for id, kind in enumerate(types) if kind != TokenType.NORMAL}
    if "<|return|>" in marked:  # in gpt-oss, <|end|> closes only one message of the answer
        marked.pop("<|end|>", None)
    ids += [marked.get(token) for token in _END_TOKENS]
    return [id for id in dict.fromkeys(ids) if id is not None]


def _vocabulary(file: GgufFile) -> tuple[list[str], list[int]]:
    """Return the tokens and their types, without the converter's padding at the end.

    Some files type an end token as normal text. As in llama.cpp, its name makes it a control token.
    """
    tokens = file.require(_KEY + "tokens")
    types = list(file.metadata.get(_KEY + "token_type") or [TokenType.NORMAL] * len(tokens))
    while types and types[-1] == TokenType.UNUSED:
        types.pop()
    for id, token in enumerate(tokens[: len(types)]):
        if token in _END_TOKENS and types[id] == TokenType.NORMAL:
            types[id] = TokenType.CONTROL
    return tokens[: len(types)], types


def _token_ids(tokens: list[str]) -> dict[str, int]:
    return {token: id for id, token in enumerate(tokens)}


def _listed_merges(file: GgufFile) -> list[tuple[str, str]]:
    return [tuple(merge.split(" ", 1)) for merge in file.require(_KEY + "merges")]


def _byte_level(file: GgufFile, tokens: list[str], types: list[int]) -> tuple[Tokenizer, bool]:
    """Return a byte-level BPE tokenizer, and whether it adds a start token by default."""
    if (name := file.require(_KEY + "pre")) not in RULES:
        raise ModelError(
            f"{file.name} has the pre-tokenizer {name!r}; supported: {', '.join(RULES)}"
        )
    rule = RULES[name]
    merges = _listed_merges(file)
    tokenizer = Tokenizer(models.BPE(_token_ids(tokens), merges, ignore_merges=rule.ignore_merges))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rule.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    if rule.nfc:
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer, rule.adds_bos


def _sentencepiece(file: GgufFile, tokens: list[str], types: list[int]) -> tuple[Tokenizer, bool]:
    """Return a SentencePiece BPE tokenizer, and whether it adds a start token by default."""
    ids = _token_ids(tokens)
    listed = _KEY + "merges" in file.metadata
    merges = _listed_merges(file) if listed else _implied_merges(file, ids, types)
    unknown = tokens[types.index(TokenType.UNKNOWN)] if TokenType.UNKNOWN in types else None
    model = models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    tokenizer = Tokenizer(model)
    encoding: list[normalizers.Normalizer] = [normalizers.Replace(" ", _SPACE)]
    decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if file.metadata.get(_KEY + "add_space_prefix", True):
        decoding.append(decoders.Strip(" ", left=1))
        if file.architecture == "phi3":  # Phi-3 also adds the space after every special token.
            encoding.insert(0, normalizers.Prepend(_SPACE))
        else:
            tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, "first", split=False)
    tokenizer.normalizer = normalizers.Sequence(encoding)
    tokenizer.decoder = decoders.Sequence(decoding)
    return tokenizer, True


def _implied_merges(file: GgufFile, ids: dict[str, int], types: list[int]) -> list[tuple[str, str]]:
    """Derive merges from scores: SentencePiece joins the neighbours whose union scores highest."""
    scores = file.require(_KEY + "scores")
    pieces = [piece for piece, id in ids.items() if types[id] == TokenType.NORMAL]
    return [
        (piece[:cut], piece[cut:])
        for piece in sorted(pieces, key=lambda piece: -scores[ids[piece]])
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in ids and piece[cut:] in ids
    ]


_BUILDERS = {"gpt2": _byte_level, "llama": _sentencepiece, "gemma4": _sentencepiece}


def _add_special_tokens(
    tokenizer: Tokenizer, file: GgufFile, tokens: list[str], types: list[int]
) -> None:
    """Register the tokens that are matched whole, before the text is split into words."""
    # Phi-3's special tokens swallow the spaces after them.
    strips = file.architecture == "phi3" and file.metadata[_KEY + "model"] == "llama"
    keeps_spaces = ("<unk>", "<s>", "<|endoftext|>")
    special_kinds = {TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED}
    tokenizer.add_tokens(
        [
            AddedToken(
                token,
                special=kind != TokenType.USER_DEFINED,
                normalized=False,
                rstrip=strips and token not in keeps_spaces,
            )
            for token, kind in zip(tokens, types, strict=True)
            if kind in special_kinds
        ]
    )


def _template(file: GgufFile) -> str | dict[str, str] | None:
    default = file.metadata.get(_TEMPLATE)
    tools = file.metadata.get(_TEMPLATE + ".tool_use")
    return {"default": default, "tool_use": tools} if default and tools else default
