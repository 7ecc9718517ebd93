"""Where a chat's images go among its tokens, as Idefics3's and SmolVLM's processor lays down."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple, Self

from starlette.requests import Request as HttpRequest
from transformers import AutoProcessor, PreTrainedConfig

from ...configs.base import Checkpointed
from ...configs.images import ImageSettings
from ...workers.protocol.errors import InvalidRequest
from ...workers.protocol.requests import Media
from .checks import check_count
from .context import context_of
from .images import ImageFile, ImageReader, image_urls
from .schemas import IMAGE_MARK, Message
from .transport import unless_disconnected

Prompt = tuple[list[int], tuple[Media, ...]]


class Vision:
    def __init__(self, processor: Any, settings: ImageSettings) -> None:
        self.reader = ImageReader(settings)
        self.chat_template: str | None = processor.chat_template
        self._processor = processor
        self._tokens_of_grid = cache(self._tokenize_grid)

    @classmethod
    def of(cls, checkpoint: Checkpointed, settings: ImageSettings) -> Self | None:
        config, _ = PreTrainedConfig.get_config_dict(checkpoint.model, revision=checkpoint.revision)
        if config.get("model_type") != "idefics3":
            return None
        processor = AutoProcessor.from_pretrained(
            checkpoint.model, revision=checkpoint.revision, trust_remote_code=False
        )
        return cls(processor, settings)

    def prompt(
        self, text: str, files: Sequence[ImageFile], tokenize: Callable[[str], list[int]]
    ) -> Prompt:
        """In `text` the mark follows each image's token. One that a user typed stays a token."""
        image_token, image_id = self._processor.image_token, self._processor.image_token_id
        marked = [rest.startswith(IMAGE_MARK) for rest in text.split(image_token)[1:]]
        if sum(marked) != len(files):
            raise InvalidRequest(
                f"messages has {len(files)} images, but the model's chat template placed "
                f"{sum(marked)}.",
                "messages",
            )
        short = tokenize(text.replace(IMAGE_MARK, ""))
        # Counted from the end, since truncation may have taken the start.
        places = [at for at, token in enumerate(short) if token == image_id]
        places = [at for at, real in zip(places[::-1], marked[::-1], strict=False) if real][::-1]
        tokens: list[int] = []
        media, done = [], 0
        for at, file in zip(places, files[len(files) - len(places) :], strict=True):
            own = self._tokens(file)
            first, end = own.index(image_id), len(own) - own[::-1].index(image_id)
            tokens += short[done:at]
            media.append(Media(file.digest, len(tokens) + first, end - first, file.data))
            tokens += own
            done = at + 1
        return tokens + short[done:], tuple(media)

    def _tokens(self, file: ImageFile) -> list[int]:
        options = {"do_image_splitting": False} if file.low_detail else {}
        count = self._processor.image_processor.get_number_of_image_patches
        _, rows, columns = count(file.height, file.width, options)
        return self._tokens_of_grid(rows, columns)

    def _tokenize_grid(self, rows: int, columns: int) -> list[int]:
        text = self._processor.replace_image_token({"rows": [[rows]], "cols": [[columns]]}, 0)
        tokenizer = self._processor.tokenizer.backend_tokenizer
        return tokenizer.encode(text, add_special_tokens=False).ids


class Images(NamedTuple):
    """Those of one chat, if any."""

    vision: Vision | None = None
    files: Sequence[ImageFile] = ()

    def prompt(self, text: str, tokenize: Callable[[str], list[int]]) -> Prompt:
        if self.vision is None:
            return tokenize(text), ()
        return self.vision.prompt(text, self.files, tokenize)


async def read_images(
    http: HttpRequest, vision: Vision | None, messages: Sequence[Message]
) -> Images:
    limits = context_of(http).settings.limits
    check_count("messages", len(messages), limits.messages)
    if not (urls := image_urls(messages)):
        return Images()
    if vision is None:
        field = next(iter(urls))
        raise InvalidRequest(f"{field} is an image, but this model takes only text.", field)
    reading = vision.reader.read(urls, fetched_bytes=limits.body_bytes)
    return Images(vision, await unless_disconnected(http, reading))


def last_tokens(prompt: list[int], media: tuple[Media, ...], count: int) -> Prompt:
    """The prompt's last `count` tokens, less what they hold of an image that would be cut."""
    start = len(prompt) - count
    start = max([start, *(each.offset + each.length for each in media if each.offset < start)])
    kept = (replace(each, offset=each.offset - start) for each in media if each.offset >= start)
    return prompt[start:] if start else prompt, tuple(kept)
