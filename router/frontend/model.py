"""The front end of a generating model: its tokenizer, chat template, tool format and defaults.

`chat` and `complete` turn an API call into a `Generation`, which is ready to run on the workers.
"""

import asyncio
import copy
import logging
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from threading import Lock
from typing import Any, Self

from ...configs.api import Limits
from ...configs.settings import ModelSettings
from ...workers.common.control_tokens import unmarked
from ...workers.common.executors import GRAMMAR_EXECUTOR, TEXT_EXECUTOR, raise_if_cancelled
from ...workers.common.protocol.errors import InvalidRequest, TooLong
from ...workers.common.protocol.requests import Adapter, Media, Request
from ...workers.common.protocol.worker_info import WorkerInfo
from ...workers.models.checkpoint import CACHED_TOKENIZERS, AdapterTokenizer, Checkpoint, NoVision
from .conversation import Conversation, ImageUrl, Message
from .editing.attachments import read_images, without_failed_image
from .editing.hints import with_hints
from .editing.truncation import truncated
from .fingerprint import fingerprint, generation_settings_digest
from .generation import Generation, Generator, Workers
from .grammars.builder import GrammarBuilder
from .images.files import ImageFile
from .images.vision import Vision
from .options.defaults import OptionRules
from .options.options import Caller, Options
from .options.requests import RequestBuilder
from .options.sampling import beams_of, sampling_of, stops_of
from .options.validation import check_count, check_token_ids
from .templates.chat_template import ChatTemplate
from .templates.next_turn import unstable_ends
from .templates.source_file import template_source
from .templates.tokenizer import Tokenizer
from .tools.constraints import chat_grammar, completion_grammar, format_token_ids
from .tools.dialect import Dialect
from .tools.parsing import ChoiceParser, TextParser
from .tools.reasoning import Thinking

logger = logging.getLogger(__name__)

_UNLIMITED = Limits(
    **dict.fromkeys(("schema_bytes", "schema_properties", "stops", "stop_length"), 2**62)
)
# The longest text that is tokenized whole, which needs some hundred bytes for each character.
_MAX_CHARACTERS = 2**21


class GeneratingModel:
    """Builds the requests for one model. Bad input raises `InvalidRequest`.

    Constructing it validates the model's settings, and needs no workers.
    """

    def __init__(self, model: ModelSettings, generator: Workers | None = None) -> None:
        self.name = model.name
        self.aliases = model.aliases
        self._generator = generator
        self.settings = settings = model.requests
        self.adapter: Adapter | None = None
        self.parent: str | None = None  # the base model's name, if this serves an adapter
        checkpoint = Checkpoint.of(model, weights=False)
        self.version = checkpoint.frontend_version
        self.vision = Vision.of(checkpoint, model.images)
        self._max_images = model.images.max_count if self.vision else 0
        pretrained = checkpoint.tokenizer
        self._why_no_images = ""
        if isinstance(checkpoint.vision, NoVision) and checkpoint.vision.reason:
            self._why_no_images = f" here: {checkpoint.vision.reason}"
        if self.vision:
            pretrained.chat_template = self.vision.chat_template or pretrained.chat_template
        self._model_settings = model
        self._base_template = pretrained.chat_template
        self._eos_token_ids = checkpoint.eos_token_ids
        self.adapter_tokens = 0  # how many ids the weights of an adapter with new tokens cover
        self._use_tokenizer(pretrained, self._eos_token_ids)
        # Copies of this front end that have an adapter's tokenizer, the latest used last.
        self._retokenized: OrderedDict[bytes, Self] = OrderedDict()
        self._retokenizing = Lock()
        self._check_token_settings()
        try:
            greedy = model.speculation.strategy == "greedy"
            self.rules = OptionRules(settings, checkpoint.generation_config, greedy)
            self._check_defaults(checkpoint.config.get_text_config().vocab_size)
        except InvalidRequest as error:
            raise ValueError(f"requests.defaults: {error}") from None
        checkpoint.check_unchanged()

    def _use_tokenizer(self, pretrained: Any, eos_token_ids: tuple[int, ...]) -> None:
        """Sets the tokenizer and all that depends on it."""
        model = self._model_settings
        settings = self.settings
        if (source := settings.chat_template) is not None:
            pretrained.chat_template = template_source(source)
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
        if settings.end_token_ids is None:
            self.end_token_ids = frozenset(eos_token_ids)
            self._chat_end_token_ids = self.end_token_ids | self.dialect.stop_ids
        else:
            self.end_token_ids = frozenset(settings.end_token_ids)
            self._chat_end_token_ids = self.end_token_ids

    @property
    def generator(self) -> Generator:
        """A new session with the workers, which pins one API call to one version."""
        assert self._generator is not None, "this front end was made without workers"
        return self._generator.session(self.version)

    @property
    def workers(self) -> Workers | None:
        return self._generator

    def with_adapter(self, adapter: Adapter) -> Self:
        """Returns this model as served with a LoRA adapter, under the adapter's name."""
        adapted = copy.copy(self)
        adapted.name = adapter.name
        adapted.adapter = adapter
        adapted.parent = self.name
        adapted.aliases = ()
        return adapted

    def with_tokenizer_of(self, adapter: Adapter) -> Self:
        """Returns this model with the adapter's own tokenizer and chat template, if it has those.

        The first call for such an adapter reads its files, so it blocks.
        """
        if not adapter.own_tokenizer:
            return self
        with self._retokenizing:
            front = self._retokenized.pop(adapter.digest, None) or self._retokenize(adapter)
            self._retokenized[adapter.digest] = front
            if len(self._retokenized) > CACHED_TOKENIZERS:
                self._retokenized.popitem(last=False)
        return front

    def _retokenize(self, adapter: Adapter) -> Self:
        own = AdapterTokenizer.load(adapter)
        own.pretrained.chat_template = own.pretrained.chat_template or self._base_template
        front = copy.copy(self)
        front.adapter_tokens = own.num_tokens
        try:
            front._use_tokenizer(own.pretrained, own.end_token_ids(self._eos_token_ids))
        except ValueError as error:
            raise InvalidRequest(
                f"The adapter {adapter.name!r} has an unusable tokenizer: {error}", "model"
            ) from None
        return front

    async def worker_info(self) -> WorkerInfo:
        """Returns the workers' facts, with the larger vocabulary of an adapter that adds tokens."""
        info = await self.generator.worker_info()
        if self.adapter_tokens > info.vocabulary:
            return replace(info, vocabulary=self.adapter_tokens)
        return info

    async def fingerprint(self) -> str:
        """Returns the fingerprint of the version, settings and adapter that answer now."""
        version = (await self.generator.worker_info()).version
        return fingerprint(version.id if version else "", self._settings_digest, self.adapter)

    async def chat(
        self, conversation: Conversation, options: Options, caller: Caller
    ) -> Generation:
        """Renders, tokenizes and validates a chat, off the event loop."""
        conversation, options = self.rules.for_chat(conversation, options, caller)
        builder = replace(
            await self._builder(options, caller), end_token_ids=self._chat_end_token_ids
        )
        images = await self._read_images(conversation, caller)
        executor = (
            GRAMMAR_EXECUTOR if conversation.tools or options.answer_format else TEXT_EXECUTOR
        )
        return await executor.run(caller.tenant.id, self._build_chat, conversation, images, builder)

    async def complete(
        self, prompts: Sequence[str | list[int]], options: Options, caller: Caller
    ) -> Generation:
        """Tokenizes and validates prompts, each a text or token ids to be used as they are."""
        options = self.rules.for_completion(options, caller)
        check_count("prompt", len(prompts), caller.limits.inputs)
        builder = await self._builder(options, caller)
        executor = GRAMMAR_EXECUTOR if options.answer_format else TEXT_EXECUTOR
        return await executor.run(caller.tenant.id, self._build_completion, prompts, builder)

    async def complete_with_images(
        self, prompt: str | list[int], urls: dict[str, ImageUrl], options: Options, caller: Caller
    ) -> Generation:
        """Like `complete`, for one prompt that has the model's placeholder for each image."""
        options = self.rules.for_completion(options, caller)
        builder = await self._builder(options, caller)
        images = await self._read_urls(caller, urls)
        assert self.vision
        vision = self.vision.with_options(options.mm_processor_kwargs)

        def build() -> Generation:
            if isinstance(prompt, str):
                tokenize = partial(builder.tokenize, field="prompt", templated=False)
                tokens, media = vision.prompt(prompt, images, tokenize, "prompt")
            else:
                tokens, media = vision.prompt_of_ids(prompt, images, "prompt")
            return self._build_completion([tokens], builder, media)

        executor = GRAMMAR_EXECUTOR if options.answer_format else TEXT_EXECUTOR
        return await executor.run(caller.tenant.id, build)

    async def tokenize_chat(
        self, conversation: Conversation, options: Options, caller: Caller
    ) -> list[int]:
        """Returns a chat's prompt tokens, with all its tools and without truncation."""
        conversation, options = self.rules.for_chat(conversation, options, caller)
        images = await self._read_images(conversation, caller)
        check_count("tools", len(conversation.tools or ()), caller.limits.tools)
        run_in_executor = partial(TEXT_EXECUTOR.run, caller.tenant.id)
        render = partial(self.template.render, cpu_s=caller.limits.template_cpu_s)
        text = await run_in_executor(
            render, with_hints(conversation, options), options.template_variables
        )
        check_count("messages", len(unmarked(text)), _MAX_CHARACTERS, "characters")
        tokenize = partial(
            self.tokenizer.encode_prompt,
            templated=True,
            salt=caller.salt.hex(),
            tenant=caller.tenant.id,
        )
        tokens, _ = await run_in_executor(self._with_images, text, images, options, tokenize)
        return tokens

    async def tokenize(
        self, text: str, add_special_tokens: bool = True, tenant: str = ""
    ) -> list[int]:
        check_count("prompt", len(text), _MAX_CHARACTERS, "characters")
        return await TEXT_EXECUTOR.run(
            tenant, self.tokenizer.encode_prompt, text, False, "", add_special_tokens
        )

    async def detokenize(self, tokens: list[int], tenant: str = "") -> str:
        vocabulary = (await self.worker_info()).vocabulary
        await TEXT_EXECUTOR.run(tenant, check_token_ids, "tokens", tokens, vocabulary)
        return await TEXT_EXECUTOR.run(tenant, self.tokenizer.decode, tokens)

    async def forget(self, tenant: str | None) -> None:
        """Drops the text that this router has cached for a tenant, or for all if it is None."""
        await asyncio.to_thread(self.forget_now, tenant)

    def forget_now(self, tenant: str | None) -> None:
        """Does the same on the calling thread."""
        with self._retokenizing:
            fronts: list[GeneratingModel] = [self, *self._retokenized.values()]
        for front in fronts:
            front.tokenizer.forget(tenant)

    async def _builder(self, options: Options, caller: Caller) -> RequestBuilder:
        worker_info = await self.worker_info()
        return RequestBuilder(
            options,
            caller,
            worker_info,
            self.settings,
            self.tokenizer,
            self.end_token_ids,
            self.adapter,
        )

    def _build_chat(
        self, conversation: Conversation, images: list[ImageFile], builder: RequestBuilder
    ) -> Generation:
        options, caller, dialect = builder.options, builder.caller, self.dialect
        check_count("tools", len(conversation.tools or ()), caller.limits.tools)
        answer_format = options.answer_format
        started = self.template.open_text(conversation)
        tool_use = conversation.tool_use(formatted=answer_format is not None)
        render = partial(
            self.template.render,
            variables=options.template_variables,
            with_tools=tool_use is not None,
            cpu_s=caller.limits.template_cpu_s,
        )
        if options.drop_oldest_turns:
            conversation, images = self._truncated(conversation, images, builder, render)
        hinted = with_hints(conversation, options)
        text = render(hinted)
        raise_if_cancelled()
        thinking = dialect.thinking(text, started)
        tokenize = partial(builder.tokenize, field="messages", templated=True)
        prompt, media = self._with_images(text, images, options, tokenize)
        grammar_builder = GrammarBuilder(self.tokenizer, caller.limits)
        grammar = None
        if tool_use or answer_format is not None:
            with grammar_builder.metered("tools" if tool_use else "response_format"):
                grammar = chat_grammar(grammar_builder, answer_format, thinking, tool_use, dialect)
        budget = dialect.budget(
            options.thinking_token_budget, thinking, tool_use, grammar is not None
        )
        shown_ids = dialect.markers(tool_use).shown | format_token_ids(
            grammar_builder, answer_format
        )
        requests = builder.requests([prompt], "messages", grammar, media, shown_ids, budget)
        if builder.worker_info.capacity.states:  # a recurrent model saves its state for next turn
            ends = unstable_ends(hinted, text, render)
            requests = [builder.with_stable_tokens(request, ends) for request in requests]
        parser: Callable[[], TextParser] = TextParser
        if tool_use or dialect.block:
            parser = partial(ChoiceParser, dialect, thinking, tool_use, started is not None)
        generation = Generation(
            self.generator, requests, options, caller, parser, grammar_builder.unenforced
        )
        if images:
            generation.recover = partial(
                self._rebuild_chat, conversation, images, builder, requests[0].media
            )
        return generation

    async def _rebuild_chat(
        self,
        conversation: Conversation,
        images: list[ImageFile],
        builder: RequestBuilder,
        media: tuple[Media, ...],
        error: InvalidRequest,
    ) -> Generation | None:
        """Builds a chat again, if a worker's `error` says that it cannot read a tool's image."""

        def rebuild() -> Generation | None:
            mended = without_failed_image(conversation, images, media, error)
            return self._build_chat(*mended, builder) if mended else None

        return await GRAMMAR_EXECUTOR.run(builder.caller.tenant.id, rebuild)

    def _truncated(
        self,
        conversation: Conversation,
        images: list[ImageFile],
        builder: RequestBuilder,
        render: Callable[[Conversation], str],
    ) -> tuple[Conversation, list[ImageFile]]:
        """Drops the oldest turns, and their images, until the prompt leaves room for an answer."""
        options = builder.options
        files = dict(zip(map(id, conversation.image_urls().values()), images, strict=True))
        tokenize = partial(builder.tokenize, field="messages", templated=True)

        def images_of(part: Conversation) -> list[ImageFile]:
            return [files[id(url)] for url in part.image_urls().values()]

        def count_tokens(part: Conversation) -> int:
            text = render(with_hints(part, options))
            try:
                return len(self._with_images(text, images_of(part), options, tokenize)[0])
            except TooLong as error:
                return error.tokens

        context = builder.worker_info.capacity.max_new_tokens(1, 1) + 1
        if bound := self.settings.bounds.prompt_tokens:
            context = min(context, bound + 1)
        answer = options.token_ceiling or options.max_tokens
        kept = truncated(conversation, count_tokens, context, answer)
        return kept, images_of(kept)

    def _build_completion(
        self,
        given: Sequence[str | list[int]],
        builder: RequestBuilder,
        media: tuple[Media, ...] = (),
    ) -> Generation:
        options, caller = builder.options, builder.caller
        prompts = []
        for index, text_or_tokens in enumerate(given):
            if isinstance(text_or_tokens, str):
                field = f"prompt[{index}]" if len(given) > 1 else "prompt"
                prompts.append(builder.tokenize(text_or_tokens, field, templated=False))
            else:
                prompts.append(text_or_tokens)
        grammar_builder = GrammarBuilder(self.tokenizer, caller.limits)
        answer_format = options.answer_format
        grammar = None
        if answer_format is not None:
            with grammar_builder.metered("response_format"):
                grammar = completion_grammar(grammar_builder, answer_format)
        shown_ids = format_token_ids(grammar_builder, answer_format)
        requests = builder.requests(prompts, "prompt", grammar, media, shown_ids)
        if (budget := options.thinking_token_budget) is not None and self.dialect.block:
            requests = [self._with_budget(request, budget) for request in requests]
        generation = Generation(
            self.generator, requests, options, caller, TextParser, grammar_builder.unenforced
        )
        if options.echo:
            for original, tokens, prompt in zip(given, prompts, generation.prompts, strict=True):
                if isinstance(original, str) and len(prompt.token_ids) == len(tokens):
                    prompt.text = original
                else:
                    prompt.text = self.tokenizer.decode(list(prompt.token_ids))
        return generation

    def _with_budget(self, request: Request, tokens: int) -> Request:
        """Limits a completion's reasoning, which its prompt may have opened, to `tokens`."""
        if request.grammar is not None or request.beams:
            raise InvalidRequest(
                "A completion cannot keep to a thinking_token_budget under beam search or a "
                "structured output; turn one of them off.",
                "thinking_token_budget",
            )
        raise_if_cancelled()
        text = self.tokenizer.decode(list(request.prompt))
        thinking = self.dialect.thinking(text, started=text)
        if thinking is not Thinking.OPEN:
            thinking = self.dialect.thinking(text, started=None)
        budget = self.dialect.budget(tokens, thinking, tool_use=None, constrained=False)
        shown_ids = request.shown_ids | self.dialect.markers(None).shown
        return replace(request, thinking=budget, shown_ids=shown_ids)

    async def _read_images(self, conversation: Conversation, caller: Caller) -> list[ImageFile]:
        check_count("messages", len(conversation.messages), caller.limits.messages)
        read = partial(self._read_urls, caller)
        takes = self.vision.takes if self.vision else lambda _: False
        return await read_images(conversation, read, self._max_images, takes)

    async def _read_urls(self, caller: Caller, urls: dict[str, ImageUrl]) -> list[ImageFile]:
        if self.vision is None:
            field = next(iter(urls))
            raise InvalidRequest(
                f"{field} is an image, but this model takes only text{self._why_no_images}.", field
            )
        return await self.vision.reader.read(urls, caller.limits.body_bytes, caller.tenant.id)

    def _with_images(
        self,
        text: str,
        images: list[ImageFile],
        options: Options,
        tokenize: Callable[[str], list[int]],
    ) -> tuple[list[int], tuple[Media, ...]]:
        """Tokenizes a rendered chat, and returns its tokens and where its images lie in them."""
        if self.vision and images:
            vision = self.vision.with_options(options.mm_processor_kwargs)
            return vision.prompt(text, images, tokenize)
        return tokenize(text), ()

    def _check_defaults(self, vocabulary: int) -> None:
        """Validates the configured defaults, as far as that is possible without workers."""
        bare = Conversation(messages=[Message(role="user")])
        conversation, options = self.rules.for_chat(bare, Options(), Caller())
        answer_format = options.answer_format
        tool_use = conversation.tool_use(formatted=answer_format is not None)
        grammar = GrammarBuilder(self.tokenizer, _UNLIMITED)
        chat_grammar(grammar, answer_format, Thinking.OVER, tool_use, self.dialect)
        sampling_of(options, vocabulary)
        beams_of(options, self.settings, constrained=answer_format is not None)
        stops_of(options, self.settings, self.end_token_ids, _UNLIMITED, vocabulary)

    def _check_token_settings(self) -> None:
        """Refuses configured token ids that the tokenizer does not have."""
        for key in ("start_token_id", "end_token_ids", "extra_stop_token_ids"):
            ids = getattr(self.settings, key) or 0
            highest = ids if isinstance(ids, int) else max(ids)
            if highest >= self.tokenizer.size:
                raise ValueError(
                    f"requests.{key} holds {highest}, but the ids of {self.name} are 0 to "
                    f"{self.tokenizer.size - 1}"
                )
