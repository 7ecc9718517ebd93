"""Places a prompt's images among its tokens."""

import copy
import re
import struct
from collections.abc import Callable, Sequence
from hashlib import sha256
from typing import Any, Self

from ....configs.images import ImageSettings, ProcessorOptions
from ....workers.common.control_tokens import MARK
from ....workers.common.protocol.errors import InvalidRequest
from ....workers.common.protocol.requests import Media
from ....workers.models.checkpoint import Checkpoint, VisionFiles
from ..options.validation import check_count
from .files import ImageFile, ImageReader
from .layouts import LAYOUTS, Placement

PromptWithImages = tuple[list[int], tuple[Media, ...]]


class Vision:
    """The router's side of a vision model: it reads images and expands their placeholders."""

    def __init__(self, files: VisionFiles, tokenizer: Any, settings: ImageSettings) -> None:
        self.reader = ImageReader(settings)
        self.chat_template = files.chat_template
        layout = LAYOUTS[files.family](files, tokenizer)
        try:
            self._layout = layout.with_options(settings.processor.model_dump(exclude_none=True))
        except ValueError as error:
            raise ValueError(f"images.processor {error}") from None
        self._max_tokens = settings.max_tokens
        # A control token that follows `MARK` was typed by a client, and stays text.
        self._placeholder = re.compile(f"(?<!{MARK}){re.escape(layout.placeholder)}")
        self._image_token = re.compile(f"(?<!{MARK}){re.escape(layout.image_token)}")

    @classmethod
    def of(cls, checkpoint: Checkpoint, settings: ImageSettings) -> Self | None:
        """Returns None for a checkpoint that has no supported vision tower."""
        files = checkpoint.vision
        return (
            cls(files, checkpoint.tokenizer, settings) if isinstance(files, VisionFiles) else None
        )

    def with_options(self, options: ProcessorOptions | None) -> Self:
        """Returns this as it serves a request that has its own `mm_processor_kwargs`."""
        if options is None:
            return self
        changed = copy.copy(self)
        try:
            changed._layout = self._layout.with_options(options.model_dump(exclude_none=True))
        except ValueError as error:
            raise InvalidRequest(f"mm_processor_kwargs {error}.", "mm_processor_kwargs") from None
        pixels, limit = (max(each._layout.pixel_bounds) for each in (changed, self))
        check_count("mm_processor_kwargs", pixels, limit, "pixels")
        return changed

    def takes(self, file: ImageFile) -> bool:
        """Returns whether the model can take an image of this shape."""
        try:
            self._place(file, 1, "")
        except InvalidRequest:
            return False
        return True

    def prompt(
        self,
        text: str,
        files: Sequence[ImageFile],
        tokenize: Callable[[str], list[int]],
        field: str = "messages",
    ) -> PromptWithImages:
        """Tokenizes `text`, which has a placeholder for each file, and expands those."""
        text = self._placeholder.sub(lambda _: self._layout.framed, text)
        self._check_count(len(self._image_token.findall(text)), files, field)
        return self._expand(tokenize(text), files, field)

    def prompt_of_ids(
        self, tokens: Sequence[int], files: Sequence[ImageFile], field: str
    ) -> PromptWithImages:
        """Expands the placeholders in a prompt of token ids, which has one for each file."""
        tokenizer = self._layout.tokenizer
        placeholder = tokenizer.convert_tokens_to_ids(self._layout.placeholder)
        framed = tokenizer.backend_tokenizer.encode(self._layout.framed, add_special_tokens=False)
        tokens = [
            each for token in tokens for each in (framed.ids if token == placeholder else [token])
        ]
        self._check_count(tokens.count(self._layout.image_id), files, field)
        return self._expand(tokens, files, field)

    def _check_count(self, placeholders: int, files: Sequence[ImageFile], field: str) -> None:
        if placeholders != len(files):
            raise InvalidRequest(
                f"{field} has {len(files)} images, but the prompt has {placeholders} places for "
                f"them. The prompt, or the chat template, needs one {self._layout.placeholder} for "
                "each.",
                field,
            )

    def _expand(
        self, unexpanded: list[int], files: Sequence[ImageFile], field: str
    ) -> PromptWithImages:
        image_id = self._layout.image_id
        positions = [position for position, token in enumerate(unexpanded) if token == image_id]
        # Match tokens to files from the end, since truncation may have removed the start.
        dropped = len(files) - len(positions)
        tokens: list[int] = []
        media = []
        done = 0
        for index, position in enumerate(positions, dropped):
            placement = self._place(files[index], index + 1, field)
            tokens += unexpanded[done:position]
            media.append(self._media(files[index], placement, len(tokens)))
            tokens += placement.tokens
            done = position + 1
        return tokens + unexpanded[done:], tuple(media)

    def _place(self, file: ImageFile, number: int, field: str) -> Placement:
        budgets = [self._max_tokens, self._layout.low_detail_tokens if file.low_detail else None]
        try:
            return self._layout.place(
                file.width, file.height, min(filter(None, budgets), default=None)
            )
        except ValueError as error:
            raise InvalidRequest(f"Image {number} {error}.", field) from None

    def _media(self, file: ImageFile, placement: Placement, start: int) -> Media:
        """Describes the span from an image's first image token to its last."""
        tokens, grid, rotary_shift, two_way = placement
        first = tokens.index(self._layout.image_id)
        end = len(tokens) - tokens[::-1].index(self._layout.image_id)
        digest = file.digest
        if any(grid):  # two grids of one file could have equal numbers of tokens
            digest = sha256(digest + struct.pack("<II", *grid)).digest()
        return Media(digest, start + first, end - first, file.data, grid, rotary_shift, two_way)
