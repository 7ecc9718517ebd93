"""What holds for every format: of its parser, and of its grammar on a real engine."""

import asyncio
import json
import random
from dataclasses import replace

import jsonschema
import pytest
from llguidance import LLMatcher
from llguidance.hf import from_tokenizer

from prefixserve.configs.api import Limits
from prefixserve.router.frontend.conversation import Conversation, Function, ToolUse
from prefixserve.router.frontend.grammars.builder import GrammarBuilder
from prefixserve.router.frontend.options.options import Caller, Options
from prefixserve.router.frontend.options.validation import validated
from prefixserve.router.frontend.tools.constraints import chat_grammar
from prefixserve.router.frontend.tools.formats import FORMATS
from prefixserve.router.frontend.tools.reasoning import Thinking
from prefixserve.router.frontend.tools.syntaxes.base import tags
from prefixserve.workers.common.protocol.errors import InvalidRequest
from prefixserve.workers.common.protocol.requests import Progress
from prefixserve.workers.serving.in_process import InProcessGenerator
from support.api_server import generating_model
from support.checkpoints import save_tiny_model
from support.engines import make_engine, run
from support.formats import added_up, byte_tokenizer, dialect_of, parser_for, read, tokens_of

every_format = pytest.mark.parametrize("name", FORMATS)
SHORT = {"type": "string", "maxLength": 3}
COUNT = {"type": "integer", "minimum": 0, "maximum": 99}
NODE = {
    "type": "object",
    "properties": {"id": COUNT, "next": {"$ref": "#/$defs/node"}},
    "required": ["id"],
    "additionalProperties": False,
}
SCHEMA = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "count": COUNT,
        "flag": {"type": "boolean"},
        "list": {"type": "array", "items": SHORT, "maxItems": 2},
        "node": {"$ref": "#/$defs/node"},
        "note": {"anyOf": [SHORT, {"type": "null"}]},
        "unit": {"enum": ["c", "true"]},
    },
    "required": ["code", "unit"],
    "$defs": {"node": NODE},
}
FUNCTIONS = [
    {"name": "f", "parameters": SCHEMA},
    {"name": "f-now"},
    {"name": "say", "parameters": {"type": "object", "properties": {"text": {"type": "string"}}}},
]
ARGUMENTS = {"code": "42", "count": 42, "flag": True, "list": ["é", "]"]}
ARGUMENTS |= {"node": {"id": 1, "next": {"id": 2}}, "note": None, "unit": "true"}
TEXT = {"text": ' a < b,\n\t"c" \\ {[( '}


def written(name, *calls):
    """A turn's calls, from pairs of a name and arguments."""
    functions = ({"name": called, "arguments": arguments} for called, arguments in calls)
    return FORMATS[name].syntax.write([{"id": "a1B2c3D4e", "function": f} for f in functions])


def thought(name):
    block = FORMATS[name].blocks[0]
    return f"{block.opener}\nHm.{block.closer}"


def calls_of(result):
    return [(called, json.loads(arguments)) for called, arguments in result.calls]


@every_format
def test_written_calls_are_read_back_with_their_types(name):
    calls = [("f", ARGUMENTS), ("f-now", {}), ("say", TEXT)]
    text = thought(name) + written(name, *calls)
    for pieces in ([text], text):
        result = read(parser_for(name, FUNCTIONS, Thinking.POSSIBLE), pieces)
        assert (result.reasoning, result.content, result.finish) == ("Hm.", "", "tool_calls")
        assert repr(calls_of(result)) == repr(calls)


@every_format
def test_no_cutting_of_any_text_changes_what_is_read(name):
    rng, call = random.Random(name), written(name, ("f", ARGUMENTS), ("say", TEXT))
    fragments = [call, thought(name), *tags(call), *tokens_of(name), *"{}[]()\"'\\<;, \nx"]
    for _ in range(60):
        chosen = rng.choices(fragments, k=rng.randrange(6)) + [call] * rng.randrange(2)
        rng.shuffle(chosen)
        text = "".join(each[: rng.choice([None, rng.randrange(len(each) + 1)])] for each in chosen)
        cuts = sorted(rng.choices(range(len(text) + 1), k=len(text) // rng.randint(1, 5)))
        pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        finish, state = rng.choice(["stop", "length"]), rng.choice(list(Thinking))
        options = {"enforced": rng.random() < 0.2, "has_tokens": rng.random() < 0.5}
        cut, whole = (
            read(parser_for(name, FUNCTIONS, state, **options), each, finish)
            for each in (pieces, [text])
        )
        assert cut == whole, text


@every_format
def test_calls_cut_at_any_point_leave_no_markup_in_the_content(name):
    text = written(name, ("f", {"code": "42", "count": 1}), ("f-now", {}))
    first = {"llama3": len('{"name"'), "llama4": len("[f(")}.get(name, 0)  # until then, only text
    for end in range(first, len(text)):
        result = read(parser_for(name, FUNCTIONS), [text[:end]], "length")
        assert result.content.strip() == "", text[:end]


def test_a_marker_spelled_with_ordinary_tokens_is_only_text():
    tokenizer, call = byte_tokenizer(tokens_of("mistral")), written("mistral", ("f-now", {}))
    spelled = [token for character in f"é {call} " for token in tokenizer.encode(character)]
    parser = parser_for("mistral", FUNCTIONS, has_tokens=True)
    result = read(parser, f"é {call} {call}", token_ids=spelled + tokenizer.encode(call))
    assert (result.content, result.calls) == (f"é {call}", [("f-now", "{}")])


@pytest.mark.parametrize(
    ("name", "closed"), [("qwen3_coder", False), ("mistral", False), ("mistral", True)]
)
def test_a_call_in_reasoning_counts_unless_the_block_closes(name, closed):
    call = written(name, ("f-now", {}))
    result = read(parser_for(name, FUNCTIONS, Thinking.OPEN), f"Hm {call}{'[/THINK]' * closed}")
    assert (result.reasoning, len(result.calls)) == ((f"Hm {call}", 0) if closed else ("Hm", 1))


def allows(name, has_tokens, required, functions=FUNCTIONS):
    """Whether the grammar accepts a text as a whole answer."""
    dialect = dialect_of(name, has_tokens)
    use = ToolUse([Function(**each) for each in functions], required, True, enforced=True)
    tokenizer = byte_tokenizer(tokens_of(name) if has_tokens else ())
    grammar = GrammarBuilder(dialect.markers(use).tokenizer, Limits())
    source = chat_grammar(grammar, None, Thinking.POSSIBLE, use, dialect)
    matcher = LLMatcher(from_tokenizer(tokenizer), source, log_level=0)

    def accepts(text):
        tokens = [*tokenizer.encode(text), tokenizer.eos_token_id]
        return matcher.validate_tokens(tokens) == len(tokens)

    return accepts


@every_format
@pytest.mark.parametrize("has_tokens", [False, True])
def test_the_grammar_allows_the_calls_that_fit_and_no_others(name, has_tokens):
    arguments = ARGUMENTS | {"list": [], "node": {"id": 1, "next": {"id": 2}}}
    right = [written(name, ("f", arguments)), thought(name) + written(name, ("say", TEXT))]
    if name != "harmony":
        right.append(written(name, ("f-now", {}), ("f", {"code": "00", "unit": "c"})))
    mistakes = [{"code": "4"}, {"count": 100}, {"unit": "f"}, {"node": {}}, {"zone": 1}]
    wrong = [written(name, ("f", arguments | each)) for each in mistakes]
    wrong += [written(name, ("f", {"code": "42"})), written(name, ("g", {}))]
    plain = "<|channel|>final<|message|>Hi" if name == "harmony" else "Hi"
    for required in (True, False):
        accepts = allows(name, has_tokens, required)
        assert [text for text in right if not accepts(text)] == []
        if required or has_tokens:  # or else a call after reasoning may pass as free text
            assert [text for text in wrong if accepts(text)] == []
        assert accepts(plain) != required


@every_format
def test_an_argument_is_held_to_every_part_of_its_schema(name):
    both = {"allOf": [{"type": "string", "pattern": "^a"}, {"pattern": "z$"}]}
    listed = {"allOf": [{"enum": ["ab", "cd"]}, {"pattern": "^a"}]}
    even = {"allOf": [{"type": "integer", "multipleOf": 3}, {"type": "number", "multipleOf": 2}]}
    parameters = {"properties": {"a": both, "b": listed, "c": even}}
    accepts = allows(name, True, True, [{"name": "f", "parameters": parameters, "strict": True}])
    right = {"a": "abz", "b": "ab", "c": 6}
    assert accepts(written(name, ("f", right)))
    for mistake in ({"a": "bz"}, {"a": "ab"}, {"b": "cd"}, {"b": "ax"}, {"c": 3}, {"c": 4}):
        assert not accepts(written(name, ("f", right | mistake))), mistake


def test_strict_refuses_by_name_what_a_bare_string_cannot_be_held_to():
    function = {
        "name": "f",
        "parameters": {"properties": {"a": {"type": "string", "format": "uri"}}},
    }
    assert allows("glm47", True, True, [function])(written("glm47", ("f", {"a": "b"})))
    with pytest.raises(InvalidRequest, match=r"of f in tools .* the format uri"):
        allows("glm47", True, True, [function | {"strict": True}])


@pytest.fixture(scope="module")
def speaker(tmp_path_factory):
    """A random model with a special token for each marker of every format."""
    tokenizer = byte_tokenizer(sorted({token for name in FORMATS for token in tokens_of(name)}))
    tokenizer.chat_template = "{% for m in messages %}{{ m.content[-40:] }}{% endfor %}"
    folder = tmp_path_factory.mktemp("speaker")
    ends = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    save_tiny_model(folder, max_position_embeddings=1024, **ends)
    tokenizer.save_pretrained(folder)
    with InProcessGenerator(make_engine(str(folder), kv_cache_gb=0.05)) as generator:
        yield str(folder), generator, tokenizer


def generation_of(speaker, name, conversation, **options):
    folder, generator, _ = speaker
    conversation = validated(
        Conversation, {"messages": [{"role": "user", "content": "Hi"}]} | conversation
    )
    model = generating_model(folder, generator, tool_format=name)
    return asyncio.run(model.chat(conversation, validated(Options, options), Caller()))


@every_format
def test_whatever_a_random_model_writes_under_the_grammar_is_valid_calls(speaker, name):
    tools = [{"type": "function", "function": each} for each in FUNCTIONS]
    choice = {"mode": "required", "tools": tools[:2]}
    conversation = {
        "tools": tools,
        "tool_choice": {"type": "allowed_tools", "allowed_tools": choice},
    }
    conversation["parallel_tool_calls"] = False
    bias = {str(speaker[2].eos_token_id): 3.0}
    options = {"n": 3, "seed": 1, "max_tokens": 900, "logit_bias": bias, "thinking_token_budget": 3}
    choices = asyncio.run(generation_of(speaker, name, conversation, **options).gather())
    results = [
        (added_up(each.events), each.text) for each in choices if each.finish_reason == "stop"
    ]
    assert len(results) == 3
    for result, text in results:
        assert (result.finish, result.content) == ("tool_calls", ""), text
        for called, arguments in calls_of(result):
            jsonschema.validate(arguments, {"f": SCHEMA, "f-now": {"const": {}}}[called])


def test_a_formats_own_stop_token_ends_the_turn(speaker):
    bias = {str(speaker[2].convert_tokens_to_ids("<|call|>")): 100.0}
    (choice,) = asyncio.run(generation_of(speaker, "harmony", {}, logit_bias=bias).gather())
    assert (len(choice.token_ids), choice.finish_reason, choice.text) == (1, "stop", "")


@pytest.mark.parametrize("budget", [0, 7])
def test_a_budget_ends_reasoning_exactly_also_with_drafts_and_after_a_failover(speaker, budget):
    folder, _, tokenizer = speaker
    (letter,), (closer,) = tokenizer.encode("a"), tokenizer.encode("</think>")
    options = {"logit_bias": {str(letter): 100.0}, "max_tokens": 12, "prediction": "a" * 20}
    conversation = {"messages": [{"role": "assistant", "content": "<think>"}]}
    generation = generation_of(
        speaker, "hermes", conversation, thinking_token_budget=budget, **options
    )
    (choice,) = asyncio.run(generation.gather())
    assert choice.token_ids == [letter] * budget + [closer] + [letter] * (11 - budget)
    result = added_up(choice.events)
    assert (result.reasoning, result.content) == ("a" * budget, "a" * (11 - budget))
    assert generation.usage.reasoning_tokens == budget
    engine = make_engine(folder, speculation={"drafter": "ngram"})
    for done in (0, 3, 7, 8):
        resume = (Progress(tuple(choice.token_ids[:done])),)
        (output,) = run(engine, replace(generation._requests[0], resume=resume))
        assert output.deltas[0].token_ids == choice.token_ids[done:]


@pytest.mark.parametrize("name", ["qwen3_coder", "gemma4", "lfm2"])
def test_arguments_outside_json_may_be_500_optional_properties(name):
    properties = {f"p{at:03}": {"type": "string"} for at in range(500)}
    accepts = allows(name, True, True, [{"name": "f", "parameters": {"properties": properties}}])
    assert accepts(written(name, ("f", {"p003": "a", "p499": "b"})))
    assert not accepts(written(name, ("f", {"p500": "a"})))


@pytest.mark.parametrize("name", ["harmony", "gemma4", "mistral", "kimi_k3"])
def test_a_budget_counts_from_where_the_model_opens_its_block(speaker, name):
    block, tokenizer = FORMATS[name].blocks[0], speaker[2]
    (letter,), opening = tokenizer.encode("a"), tokenizer.encode(block.opener)
    options = {"logit_bias": {str(letter): 100.0}, "max_tokens": 80, "thinking_token_budget": 4}
    (request,) = generation_of(speaker, name, {}, **options)._requests
    resumed = replace(request, resume=(Progress(tuple(opening)),))
    (delta,) = run(make_engine(speaker[0]), resumed)[0].deltas
    assert delta.text.startswith("aaaa" + block.closer) and delta.text.endswith("aaaa")
    result = read(parser_for(name, None, Thinking.POSSIBLE), [block.opener, delta.text], "length")
    assert (result.reasoning, set(result.content)) == ("aaaa", {"a"})
