"""Places a chat's images among its tokens, as the processor of Idefics3 and SmolVLM does."""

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
    """The router's side of a vision model: it reads images and expands their placeholders."""

    def __init__(self, processor: Any, settings: ImageSettings) -> None:
        self.reader = ImageReader(settings)
        self.chat_template: str | None = processor.chat_template
        self._processor = processor
        self._tokens_of_grid = cache(self._tokenize_grid)

    @classmethod
    def of(cls, checkpoint: Checkpoint, settings: ImageSettings) -> Self | None:
        """Returns None for a checkpoint that has no supported vision tower."""
        if checkpoint.raw_config.get("model_type") != "idefics3":
            return None
        processor = AutoProcessor.from_pretrained(checkpoint.folder, trust_remote_code=False)
        return cls(processor, settings)

    def prompt(
        self, text: str, files: Sequence[ImageFile], tokenize: Callable[[str], list[int]]
    ) -> tuple[list[int], tuple[Media, ...]]:
        """Tokenizes `text`, expanding each image's placeholder. Returns the tokens and the images.

        In `text`, `IMAGE_MARK` follows the image token of each real image. An image token without
        the mark takes no image.
        """
        image_token, image_id = self._processor.image_token, self._processor.image_token_id
        marked = [rest.startswith(IMAGE_MARK) for rest in text.split(image_token)[1:]]
        if sum(marked) != len(files):
            raise InvalidRequest(
                f"messages has {len(files)} images, but the model's chat template placed "
                f"{sum(marked)}.",
                "messages",
            )
        unexpanded = tokenize(text.replace(IMAGE_MARK, ""))
        positions = [position for position, token in enumerate(unexpanded) if token == image_id]
        # Match tokens to marks from the end, since truncation may have removed the start.
        from_end = zip(reversed(positions), reversed(marked), strict=False)
        positions = sorted(position for position, is_marked in from_end if is_marked)
        tokens: list[int] = []
        media = []
        done = 0
        for position, file in zip(positions, files[len(files) - len(positions) :], strict=True):
            image_tokens = self._tokens(file)
            first = image_tokens.index(image_id)
            end = len(image_tokens) - image_tokens[::-1].index(image_id)
            tokens += unexpanded[done:position]
            media.append(Media(file.digest, len(tokens) + first, end - first, file.data))
            tokens += image_tokens
            done = position + 1
        return tokens + unexpanded[done:], tuple(media)

    def _tokens(self, file: ImageFile) -> list[int]:
        """Returns the tokens that stand for an image, which depend on its grid of tiles."""
        options = {"do_image_splitting": False} if file.low_detail else {}
        count = self._processor.image_processor.get_number_of_image_patches
        _, rows, columns = count(file.height, file.width, options)
        return self._tokens_of_grid(rows, columns)

    def _tokenize_grid(self, rows: int, columns: int) -> list[int]:
        text = self._processor.replace_image_token({"rows": [[rows]], "cols": [[columns]]}, 0)
        tokenizer = self._processor.tokenizer.backend_tokenizer
        return tokenizer.encode(text, add_special_tokens=False).ids
