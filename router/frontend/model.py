"""A generating model's front end: everything but its weights."""

import asyncio
import copy
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Self

from ...configs.api import Limits
from ...configs.settings import ModelSettings
from ...workers.common.control_tokens import unmarked
from ...workers.common.executors import GRAMMAR_EXECUTOR, TEXT_EXECUTOR, raise_if_cancelled
from ...workers.common.protocol.errors import InvalidRequest
from ...workers.common.protocol.requests import Adapter, Media
from ...workers.models.checkpoint import Checkpoint
from .conversation import Conversation, Message
from .fingerprint import fingerprint, generation_settings_digest
from .generation import Generation
from .grammars.builder import GrammarBuilder
from .images.files import ImageFile
from .images.vision import Vision
from .options.options import Caller, OptionRules, Options
from .options.requests import RequestBuilder
from .options.sampling import beams_of, sampling_of, stops_of
from .options.validation import check_count, check_token_ids
from .service import Generator, Workers
from .templates.chat_template import ChatTemplate
from .templates.next_turn import unstable_ends
from .templates.tokenizer import Tokenizer
from .tools.constraints import chat_grammar, completion_grammar
from .tools.dialect import Dialect
from .tools.parsing import ChoiceParser, TextParser
from .tools.reasoning import Thinking

logger = logging.getLogger(__name__)

_UNLIMITED = Limits(
    **dict.fromkeys(("schema_bytes", "schema_properties", "stops", "stop_length"), 2**62)
)
_MOST_CHARACTERS = 2**21  # to tokenize whole, which needs some hundred bytes of memory for each


class GeneratingModel:
    """Making one checks its settings, and needs no workers. Bad input raises `InvalidRequest`."""

    def __init__(self, model: ModelSettings, generator: Workers | None = None) -> None:
        self.name, self.aliases, self._generator = model.name, model.aliases, generator
        self.settings = settings = model.requests
        self.adapter: Adapter | None = None
        self.parent: str | None = None  # of an adapter
        raise_if_cancelled = Checkpoint.of(model, weights=False)
        self.version = raise_if_cancelled.frontend_version
        self.vision, pretrained = (
            Vision.of(raise_if_cancelled, model.images),
            raise_if_cancelled.tokenizer,
        )
        self._why_no_images = ""
        if raise_if_cancelled.raw_config.get("vision_config"):
            kind = raise_if_cancelled.raw_config.get("model_type")
            self._why_no_images = f" here: the vision tower of {kind} is not supported"
        if self.vision:
            pretrained.chat_template = self.vision.chat_template or pretrained.chat_template
        if (source := settings.chat_template) is not None:
            is_text = "{{" in source or "{%" in source
            pretrained.chat_template = source if is_text else Path(source).read_text("utf-8-sig")
        self.tokenizer = Tokenizer(pretrained, settings.start_token_id)
        self.template = template = ChatTemplate(
            pretrained,
            settings.tool_format,
            settings.template_date,
            settings.parse_control_tokens,
            settings.defaults.chat_template_kwargs,
        )
        self._settings_digest = generation_settings_digest(model, template.source)
        self.dialect = Dialect(template.tool_format, self.tokenizer, template.source)
        if template.fallback:
            logger.warning("%s: %s", self.name, template.fallback)
        ends = settings.end_token_ids
        self.end_token_ids = frozenset(raise_if_cancelled.eos_token_ids if ends is None else ends)
        self._turn_ends = self.end_token_ids.union(self.dialect.stop_ids if ends is None else ())
        self._check_token_settings()
        try:
            greedy = model.speculation.strategy == "greedy"
            self.rules = OptionRules(settings, raise_if_cancelled.generation_config, greedy)
            self._check_defaults(raise_if_cancelled.config.get_text_config().vocab_size)
        except InvalidRequest as error:
            raise ValueError(f"requests.defaults: {error}") from None
        raise_if_cancelled.check_unchanged()

    @property
    def generator(self) -> Generator:
        """A new session each time, so that each call is pinned to a version by itself."""
        assert self._generator is not None, "this front end was made without workers"
        return self._generator.session(self.version)

    def under(self, adapter: Adapter) -> Self:
        adapted = copy.copy(self)
        adapted.name, adapted.adapter, adapted.parent = adapter.name, adapter, self.name
        adapted.aliases = ()
        return adapted

    async def fingerprint(self) -> str:
        """Names the version, settings and adapter that answer now."""
        version = (await self.generator.worker_info()).version
        return fingerprint(version.id if version else "", self._settings_digest, self.adapter)

    async def chat(
        self, conversation: Conversation, options: Options, caller: Caller
    ) -> Generation:
        conversation, options = self.rules.for_chat(conversation, options, caller)
        builder = replace(await self._builder(options, caller), end_token_ids=self._turn_ends)
        images = await self._read_images(conversation, caller)
        lanes = GRAMMAR_EXECUTOR if conversation.tools or options.answer_format else TEXT_EXECUTOR
        return await lanes.run(caller.tenant.id, self._chat, conversation, images, builder)

    async def complete(
        self, prompts: Sequence[str | list[int]], options: Options, caller: Caller
    ) -> Generation:
        """Each of one or more prompts is a text, or token ids to be fed as they are."""
        options = self.rules.for_completion(options, caller)
        check_count("prompt", len(prompts), caller.limits.inputs)
        builder = await self._builder(options, caller)
        lanes = GRAMMAR_EXECUTOR if options.answer_format else TEXT_EXECUTOR
        return await lanes.run(caller.tenant.id, self._complete, prompts, builder)

    async def tokenize_chat(
        self, conversation: Conversation, options: Options, caller: Caller
    ) -> list[int]:
        """With all its tools, and however long."""
        conversation, options = self.rules.for_chat(conversation, options, caller)
        images = await self._read_images(conversation, caller)
        check_count("tools", len(conversation.tools or ()), caller.limits.tools)
        in_lane = partial(TEXT_EXECUTOR.run, caller.tenant.id)
        render = partial(self.template.render, cpu_s=caller.limits.template_cpu_s)
        text = await in_lane(render, conversation, options.template_variables)
        check_count("messages", len(unmarked(text)), _MOST_CHARACTERS, "characters")
        tokenize = partial(
            self.tokenizer.encode_prompt,
            templated=True,
            salt=caller.salt.hex(),
            tenant=caller.tenant.id,
        )
        return (await in_lane(self._with_images, text, images, tokenize))[0]

    async def tokenize(
        self, text: str, add_special_tokens: bool = True, tenant: str = ""
    ) -> list[int]:
        check_count("prompt", len(text), _MOST_CHARACTERS, "characters")
        return await TEXT_EXECUTOR.run(
            tenant, self.tokenizer.encode_prompt, text, False, "", add_special_tokens
        )

    async def detokenize(self, tokens: list[int], tenant: str = "") -> str:
        vocabulary = (await self.generator.worker_info()).vocabulary
        await TEXT_EXECUTOR.run(tenant, check_token_ids, "tokens", tokens, vocabulary)
        return await TEXT_EXECUTOR.run(tenant, self.tokenizer.decode, tokens)

    async def forget(self, tenant: str | None) -> None:
        """Drops the text that this router has cached for a tenant, or for None everyone's."""
        await asyncio.to_thread(self.tokenizer.forget, tenant)

    async def _builder(self, options: Options, caller: Caller) -> RequestBuilder:
        worker_info = await self.generator.worker_info()
        return RequestBuilder(
            options,
            caller,
            worker_info,
            self.settings,
            self.tokenizer,
            self.end_token_ids,
            self.adapter,
        )

    def _chat(
        self, conversation: Conversation, images: list[ImageFile], builder: RequestBuilder
    ) -> Generation:
        options, caller, dialect = builder.options, builder.caller, self.dialect
        check_count("tools", len(conversation.tools or ()), caller.limits.tools)
        wanted, started = options.answer_format, self.template.open_text(conversation)
        use = conversation.tool_use(formatted=wanted is not None)
        render = partial(
            self.template.render,
            variables=options.template_variables,
            with_tools=use is not None,
            cpu_s=caller.limits.template_cpu_s,
        )
        text = render(conversation)
        raise_if_cancelled()
        thinking = dialect.thinking(text, started)
        tokenize = partial(builder.tokenize, field="messages", templated=True)
        prompt, media = self._with_images(text, images, tokenize)
        rules, grammar = GrammarBuilder(self.tokenizer, caller.limits), None
        if use or wanted is not None:
            with rules.metered("tools" if use else "response_format"):
                grammar = chat_grammar(rules, wanted, thinking, use, dialect)
        budget = dialect.budget(options.thinking_token_budget, thinking, use, grammar is not None)
        shown = dialect.markers(use).shown
        requests = builder.requests([prompt], "messages", grammar, media, shown, budget)
        if builder.worker_info.capacity.states:
            ends = unstable_ends(conversation, text, render)
            requests = [builder.with_stable_tokens(each, ends) for each in requests]
        parser: Callable[[], TextParser] = TextParser
        if use or dialect.block:
            parser = partial(ChoiceParser, dialect, thinking, use, started is not None)
        return Generation(self.generator, requests, options, caller, parser, rules.unenforced)

    def _complete(self, given: Sequence[str | list[int]], builder: RequestBuilder) -> Generation:
        options, caller = builder.options, builder.caller
        prompts = [
            builder.tokenize(each, f"prompt[{at}]" if len(given) > 1 else "prompt", templated=False)
            if isinstance(each, str)
            else each
            for at, each in enumerate(given)
        ]
        rules, wanted = GrammarBuilder(self.tokenizer, caller.limits), options.answer_format
        grammar = None
        if wanted is not None:
            with rules.metered("response_format"):
                grammar = completion_grammar(rules, wanted)
        requests = builder.requests(prompts, "prompt", grammar)
        generation = Generation(
            self.generator, requests, options, caller, TextParser, rules.unenforced
        )
        if options.echo:
            for each, tokens, prompt in zip(given, prompts, generation.prompts, strict=True):
                if isinstance(each, str) and len(prompt.token_ids) == len(tokens):
                    prompt.text = each
                else:
                    prompt.text = self.tokenizer.decode(list(prompt.token_ids))
        return generation

    async def _read_images(self, conversation: Conversation, caller: Caller) -> list[ImageFile]:
        check_count("messages", len(conversation.messages), caller.limits.messages)
        if not (urls := conversation.image_urls()):
            return []
        if self.vision is None:
            field = next(iter(urls))
            raise InvalidRequest(
                f"{field} is an image, but this model takes only text{self._why_no_images}.", field
            )
        return await self.vision.reader.read(urls, caller.limits.body_bytes, caller.tenant.id)

    def _with_images(
        self, text: str, images: list[ImageFile], tokenize: Callable[[str], list[int]]
    ) -> tuple[list[int], tuple[Media, ...]]:
        if self.vision and images:
            return self.vision.prompt(text, images, tokenize)
        return tokenize(text), ()

    def _check_defaults(self, vocabulary: int) -> None:
        """As far as it can go without workers, make a request that names nothing."""
        bare = Conversation(messages=[Message(role="user")])
        conversation, options = self.rules.for_chat(bare, Options(), Caller())
        wanted = options.answer_format
        use = conversation.tool_use(formatted=wanted is not None)
        grammar = GrammarBuilder(self.tokenizer, _UNLIMITED)
        chat_grammar(grammar, wanted, Thinking.OVER, use, self.dialect)
        sampling_of(options, vocabulary)
        beams_of(options, self.settings, constrained=wanted is not None)
        stops_of(options, self.settings, self.end_token_ids, _UNLIMITED, vocabulary)

    def _check_token_settings(self) -> None:
        for key in ("start_token_id", "end_token_ids", "extra_stop_token_ids"):
            ids = getattr(self.settings, key) or 0
            highest = ids if isinstance(ids, int) else max(ids)
            if highest >= self.tokenizer.size:
                raise ValueError(
                    f"requests.{key} holds {highest}, but the ids of {self.name} are 0 to "
                    f"{self.tokenizer.size - 1}"
                )
