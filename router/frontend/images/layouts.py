"""Works out each family's tokens for an image from its width and height, as its processor would.

The grid that is chosen here travels with the image, and the worker resizes to it.
"""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, Self

from ....workers.models.checkpoint import VisionFiles

_MAX_ASPECT = 200  # Qwen's own limit, which also bounds what LLaVA resizes before it crops
_IDEFICS3_MAX_EDGE = 4096


class Placement(NamedTuple):
    """The tokens that replace an image's one image token, and how the decoder treats them."""

    tokens: list[int]
    grid: tuple[int, int] = (0, 0)  # these three are as in `Media`
    rotary_shift: int = 0
    two_way: bool = False


class Layout(ABC):
    """One family's rule for an image's tokens."""

    low_detail_tokens = 256  # the budget for `"detail": "low"`
    options: tuple[str, ...] = ()  # the keys of its processor that `mm_processor_kwargs` can set

    def __init__(self, files: VisionFiles, tokenizer: Any) -> None:
        self.config = files.config
        self.processor = files.processor
        self.tokenizer = tokenizer
        self.image_id: int = files.config.image_token_id
        self.image_token: str = tokenizer.convert_ids_to_tokens(self.image_id)

    @property
    def placeholder(self) -> str:
        """What the chat template writes for an image."""
        return self.image_token

    @property
    def framed(self) -> str:
        """The text that replaces the placeholder before tokenizing. It has one image token."""
        return self.image_token

    def with_options(self, options: dict[str, int]) -> Self:
        """Return this layout with other values for its processor, or raise `ValueError`."""
        if unknown := sorted(options.keys() - set(self.options)):
            accepted = " and ".join(self.options) or "none of them"
            raise ValueError(f"sets {unknown[0]}, but this model's images take {accepted}")
        changed = copy.copy(self)
        changed.processor = self.processor | options
        return changed

    @property
    def pixel_bounds(self) -> tuple[int, int]:
        """The fewest and the most pixels of a resized image, or zeros if no option sets those."""
        return 0, 0

    @abstractmethod
    def place(self, width: int, height: int, budget: int | None) -> Placement:
        """Lay out an image, in at most `budget` tokens if the family can vary their number.

        Raises `ValueError`, with words that follow the image's name, if the model cannot take it.
        """

    def _between(self, start_id: int, end_id: int) -> str:
        return "".join(self.tokenizer.convert_ids_to_tokens([start_id, self.image_id, end_id]))


class Qwen(Layout):
    """An image keeps about its size, within the processor's bounds on its pixels."""

    options = ("min_pixels", "max_pixels")

    @property
    def pixel_bounds(self) -> tuple[int, int]:
        size = self.processor.get("size", {})
        fewest = self.processor.get("min_pixels", size.get("shortest_edge", 56 * 56))
        most = self.processor.get("max_pixels", size.get("longest_edge", 28 * 28 * 1280))
        return fewest, most

    def place(self, width: int, height: int, budget: int | None) -> Placement:
        _check_aspect(width, height)
        vision = self.config.vision_config
        edge = vision.patch_size * vision.spatial_merge_size
        fewest, most = self.pixel_bounds
        if budget:
            most = min(most, budget * edge**2)
        rows, columns = round(height / edge), round(width / edge)
        if rows * columns * edge**2 > most:
            scale = math.sqrt(height * width / most)
            rows, columns = (max(1, math.floor(side / scale / edge)) for side in (height, width))
        elif rows * columns * edge**2 < fewest:
            scale = math.sqrt(fewest / (height * width))
            rows, columns = (math.ceil(side * scale / edge) for side in (height, width))
        rows, columns = _within(rows, columns, budget)
        count = rows * columns
        return Placement([self.image_id] * count, (rows, columns), max(rows, columns) - count)


class Gemma3(Layout):
    """Every image has the same number of tokens."""

    @property
    def placeholder(self) -> str:
        return self.tokenizer.convert_ids_to_tokens(self.config.boi_token_id)

    @property
    def framed(self) -> str:
        return f"\n\n{self._between(self.config.boi_token_id, self.config.eoi_token_id)}\n\n"

    def place(self, width: int, height: int, budget: int | None) -> Placement:
        return Placement([self.image_id] * self.config.mm_tokens_per_image, two_way=True)


class Gemma4(Layout):
    """An image is scaled, up or down, to fill a budget of tokens."""

    low_detail_tokens = 70
    options = ("max_soft_tokens",)

    @property
    def framed(self) -> str:
        return self._between(self.config.boi_token_id, self.config.eoi_token_id)

    def place(self, width: int, height: int, budget: int | None) -> Placement:
        vision = self.config.vision_config
        edge = vision.patch_size * vision.pooling_kernel_size
        most = self.processor.get("max_soft_tokens", 280)
        most = min(most, budget or most)
        scale = math.sqrt(most * edge**2 / (height * width))
        rows, columns = (math.floor(scale * side / edge) for side in (height, width))
        if not rows or not columns:  # a thin image becomes one row or one column
            rows, columns = (
                max(1, min(a // b, most)) for a, b in ((height, width), (width, height))
            )
        two_way = self.config.text_config.use_bidirectional_attention == "vision"
        return Placement([self.image_id] * (rows * columns), (rows, columns), two_way=two_way)


class Pixtral(Layout):
    """An image shrinks to fit a square. Each row ends in a break token, and the last in an end."""

    def place(self, width: int, height: int, budget: int | None) -> Placement:
        edge = self.config.vision_config.patch_size * getattr(self.config, "spatial_merge_size", 1)
        size = self.processor.get("size", {})
        tallest, widest = (
            size.get("longest_edge") or size.get(side, 1024) for side in ("height", "width")
        )
        if (ratio := max(height / tallest, width / widest)) > 1:
            height, width = math.floor(height / ratio), math.floor(width / ratio)
        rows, columns = (max(1, math.ceil(side / edge)) for side in (height, width))
        rows, columns = _within(rows, columns, budget)
        row_end, image_end = self.tokenizer.convert_tokens_to_ids(["[IMG_BREAK]", "[IMG_END]"])
        tokens = ([self.image_id] * columns + [row_end]) * rows
        return Placement([*tokens[:-1], image_end], (rows, columns))


class Llava(Layout):
    """Every image has a token for each of the tower's patches."""

    def place(self, width: int, height: int, budget: int | None) -> Placement:
        _check_aspect(width, height)
        vision = self.config.vision_config
        count = (vision.image_size // vision.patch_size) ** 2
        count += vision.model_type == "clip_vision_model"  # its class token
        count -= self.config.vision_feature_select_strategy == "default"
        return Placement([self.image_id] * count)


class Idefics3(Layout):
    """An image is a grid of square tiles and then one tile of the whole, or that tile alone."""

    low_detail_tokens = 1

    def __init__(self, files: VisionFiles, tokenizer: Any) -> None:
        super().__init__(files, tokenizer)
        vision = self.config.vision_config
        self._tile_tokens = (
            vision.image_size // vision.patch_size // self.config.scale_factor
        ) ** 2
        self._tokens_by_grid: dict[tuple[int, int], list[int]] = {}

    def place(self, width: int, height: int, budget: int | None) -> Placement:
        rows, columns = grid = self._grid(width, height)
        too_many = budget and (rows * columns + 1) * self._tile_tokens > budget
        if grid == (1, 1) or too_many or not self.processor.get("do_image_splitting", True):
            grid = (0, 0)
        if grid not in self._tokens_by_grid:
            encoding = self.tokenizer.backend_tokenizer.encode(
                self._text(*grid), add_special_tokens=False
            )
            self._tokens_by_grid[grid] = encoding.ids
        return Placement(self._tokens_by_grid[grid])

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        """Return the rows and columns of tiles, with the processor's rounding at each step."""
        is_wide = width >= height

        def across(length: int) -> int:
            """Return the short edge for a long edge of `length`, at the current proportions."""
            aspect = short / long if not is_wide else long / short
            return int(length / aspect) if is_wide else int(length * aspect)

        long, short = max(width, height), min(width, height)
        if self.processor.get("do_resize", True):
            length = self.processor.get("size", {}).get("longest_edge", 4 * 364)
            long, short = length, max(1, across(length) + across(length) % 2)
            if long > _IDEFICS3_MAX_EDGE:
                long, short = _IDEFICS3_MAX_EDGE, max(1, across(_IDEFICS3_MAX_EDGE))
        tile = self.processor.get("max_image_size", {}).get("longest_edge", 364)
        along = math.ceil(long / tile)
        over = max(1, math.ceil(across(along * tile) / tile))
        return (over, along) if is_wide else (along, over)

    def _text(self, rows: int, columns: int) -> str:
        around = "<fake_token_around_image>"
        tile = self.image_token * self._tile_tokens
        lines = [
            "".join(f"{around}<row_{row}_col_{column}>{tile}" for column in range(1, columns + 1))
            for row in range(1, rows + 1)
        ]
        grid = "\n".join(lines) + "\n\n" if lines else ""
        return f"{grid}{around}<global-img>{tile}{around}"


LAYOUTS: dict[str, Callable[[VisionFiles, Any], Layout]] = {
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "gemma4_unified": Gemma4,
    "idefics3": Idefics3,
    "llava": Llava,
    "pixtral": Pixtral,
    "qwen": Qwen,
}


def _check_aspect(width: int, height: int) -> None:
    if max(width, height) > _MAX_ASPECT * min(width, height):
        raise ValueError(
            f"has {width} x {height} pixels, but for this model one edge may be at most "
            f"{_MAX_ASPECT} times as long as the other"
        )


def _within(rows: int, columns: int, budget: int | None) -> tuple[int, int]:
    """Shrink a grid to at most `budget` cells, keeping its proportions as far as possible."""
    if not budget or rows * columns <= budget:
        return rows, columns
    scale = math.sqrt(budget / (rows * columns))
    rows, columns = (min(budget, max(1, int(side * scale))) for side in (rows, columns))
    return rows, columns
