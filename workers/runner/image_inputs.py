"""Puts a step's images into the forward pass: their features, positions and attention spans."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..engine.step import ImageRows, Step
from ..models.decoder import Decoder
from ..models.vision.decoder_parts import DeepstackLayer, multi_axis_tables
from .images import HeldFeatures
from .inputs import Inputs


class _Placed(NamedTuple):
    """The part of one image that a step feeds."""

    image: ImageRows
    rows: np.ndarray  # its tokens' indices in the batch
    positions: np.ndarray | None  # under M-RoPE, [tokens, 3]: the time, row and column of each


class ImageInputs:
    """Writes only to buffers that never move, so a recorded pass serves steps with images too.

    For each step, call `stage` before the inputs are uploaded, and `write_features` once the tokens
    are embedded.
    """

    def __init__(self, decoder: Decoder, inputs: Inputs, features: HeldFeatures) -> None:
        assert decoder.model.image_use
        self._use = use = decoder.model.image_use
        self._features = features
        self._host = inputs.staging.host
        self._device = device = decoder.kernels.device
        self._residual = decoder.residual
        self._takes_features = decoder.embeddings.has_input  # A later pipeline stage does not.
        self._deepstack = [
            layer.features for layer in decoder.layers if isinstance(layer, DeepstackLayer)
        ]
        self._lookahead = torch.zeros(len(decoder.residual), dtype=torch.int32, device=device)
        inputs.lookaheads = dict.fromkeys(use.two_way_windows, self._lookahead)
        self._tables = multi_axis_tables(decoder.layers)
        self._first_spare_row = decoder.model.context_tokens
        # The axis of each column of a rotary table, which has cosines and then sines.
        self._column_axes = torch.tensor(use.rotary_axes * 2, dtype=torch.long, device=device)
        self._placed: list[_Placed] = []

    def stage(self, step: Step, starts: np.ndarray) -> None:
        """Adjust the staged tokens and positions. `starts` is what `Inputs.fill` returned."""
        if self._placed:
            self._clear_last_step()
        decodes = step.decodes
        positions = self._host["positions"]
        if decodes.rotary_shifts:
            query_lens = np.diff(starts[: len(decodes) + 1])
            shifts = np.frombuffer(decodes.rotary_shifts, np.int32).repeat(query_lens)
            positions[: len(shifts)] += shifts
        for index, chunk in enumerate(step.chunks, len(decodes)):
            start = int(starts[index])
            end = start + len(chunk.tokens)
            if chunk.rotary_shift:
                positions[start:end] += chunk.rotary_shift
            for image in chunk.images:
                rows = np.array(image.offsets) + start
                on_grid = self._stage_grid(image, rows, end) if self._tables else None
                if self._use.pad_token_id is not None:
                    self._host["tokens"][rows] = self._use.pad_token_id
                self._placed.append(_Placed(image, rows, on_grid))

    def write_features(self) -> None:
        """Overwrite the embeddings of the staged images' tokens, and fill their other inputs."""
        for image, host_rows, positions in self._placed:
            rows = self._on_device(host_rows)
            if self._takes_features:
                features = self._features.held[image.image][image.first : image.first + len(rows)]
                parts = features.to(self._device).chunk(1 + len(self._deepstack), dim=1)
                for buffer, part in zip([self._residual, *self._deepstack], parts, strict=True):
                    buffer[rows] = part
            if self._use.two_way_windows:
                assert image.first + len(rows) == image.image.tokens, "a two-way image is never cut"
                self._lookahead[rows] = (rows[-1] - rows).int()
            if positions is not None:
                by_column = self._on_device(positions)[:, self._column_axes]
                for table in self._tables:
                    table[self._first_spare_row + rows] = table.gather(0, by_column)

    def _stage_grid(self, image: ImageRows, rows: np.ndarray, chunk_end: int) -> np.ndarray:
        """Point an image's tokens at spare rows of the rotary tables, and return their positions.

        An image takes as many positions as its longer edge has tokens, and the text after it
        continues from there.
        """
        positions = self._host["positions"]
        height, width = image.image.grid
        corner = int(positions[rows[0]]) - image.first
        down, across = np.divmod(image.first + np.arange(len(rows)), width)
        positions[rows] = self._first_spare_row + rows
        positions[rows[-1] + 1 : chunk_end] += max(height, width) - height * width
        return corner + np.stack([np.zeros_like(down), down, across], axis=1)

    def _clear_last_step(self) -> None:
        end = int(self._placed[-1].rows[-1]) + 1
        for buffer in (self._lookahead, *self._deepstack):
            buffer[:end] = 0
        self._placed = []

    def _on_device(self, indices: np.ndarray) -> Tensor:
        return torch.from_numpy(indices).to(self._device, torch.long)
