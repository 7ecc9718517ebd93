"""Where a chat's images go among its tokens, as Idefics3's and SmolVLM's processor lays down."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, Self

from transformers import AutoProcessor

from ....configs.images import ImageSettings
from ....workers.common.protocol.errors import InvalidRequest
from ....workers.common.protocol.requests import Media
from ....workers.models.checkpoint import Checkpoint
from ..conversation import IMAGE_MARK
from .files import ImageFile, ImageReader


class Vision:
    def __init__(self, processor: Any, settings: ImageSettings) -> None:
        self.reader = ImageReader(settings)
        self.chat_template: str | None = processor.chat_template
        self._processor = processor
        self._tokens_of_grid = cache(self._tokenize_grid)

    @classmethod
    def of(cls, checkpoint: Checkpoint, settings: ImageSettings) -> Self | None:
        if checkpoint.raw_config.get("model_type") != "idefics3":
            return None
        processor = AutoProcessor.from_pretrained(checkpoint.folder, trust_remote_code=False)
        return cls(processor, settings)

    def prompt(
        self, text: str, files: Sequence[ImageFile], tokenize: Callable[[str], list[int]]
    ) -> tuple[list[int], tuple[Media, ...]]:
        """In `text` the mark follows each image's token. One without the mark takes no image."""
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
