"""Keeps a decoder's packed weights in the start cache, and maps them from there.

A later start then packs nothing, and all the workers on a node use one copy in the page cache.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping

import msgspec
from torch import Tensor

from ...kernels.cpu.backend import CpuKernels
from ...kernels.cpu.build import build_id
from ...kernels.cpu.relocation import MatrixPlace, MatrixReader, MatrixWriter
from ...kernels.interface import Kernels
from ...kernels.linear import Matrix
from ..models.checkpoint import Checkpoint
from ..models.checkpoint.digest import digest_value
from ..models.decoder import Decoder
from ..models.identity import CODE, LIBRARIES
from ..models.loading.source import ExpertWeights, Rows, WeightSource
from .start_cache import StartCache

# An entry holds the matrices, an index of their places by call, and then the size of that index.
_INDEX_SIZE_BYTES = 8

Packed = dict[str, list[Matrix]]  # what each call of a `WeightSource` gave


def load_shared(
    cache: StartCache | None,
    checkpoint: Checkpoint,
    kernels: Kernels,
    variant: object,
    source: WeightSource,
    build: Callable[[WeightSource], Decoder],
) -> Decoder:
    """Return `build(source)`, with its matrices mapped from the cache if that is possible.

    `variant` is JSON data that names every setting which changes the matrices.
    """
    if cache is None or not isinstance(kernels, CpuKernels):
        return build(source)
    types = kernels.weight_dtype, kernels.matmul_dtype
    key = digest_value([checkpoint.version.id, CODE, LIBRARIES, build_id(), types, variant])
    contents = cache.read(key)
    if contents is None:
        with cache.making(key):
            contents = cache.read(key)  # Another worker may have made it meanwhile.
            if contents is None:
                packed: Packed = {}
                decoder = build(_PackedOnce(source, packed))
                checkpoint.check_unchanged()  # or the entry would not hold what its key says
                if not cache.write(key, _encode(packed)):
                    return decoder
                del decoder, packed  # so that the weights are not resident twice
                contents = cache.read(key)
    return build(source if contents is None else _PackedOnce(source, _decode(contents)))


def _encode(packed: Packed) -> list[memoryview]:
    writer = MatrixWriter()
    places = {call: list(map(writer.add, matrices)) for call, matrices in packed.items()}
    index = msgspec.msgpack.encode(places)
    return [*writer.pieces, memoryview(index + len(index).to_bytes(_INDEX_SIZE_BYTES))]


def _decode(contents: memoryview) -> Packed:
    end = len(contents) - _INDEX_SIZE_BYTES
    index = contents[end - int.from_bytes(contents[end:]) : end]
    places = msgspec.msgpack.decode(index, type=dict[str, list[MatrixPlace]])
    reader = MatrixReader(contents)
    return {call: list(map(reader.matrix, each)) for call, each in places.items()}


class _PackedOnce(WeightSource):
    """Takes matrices from `packed`, and adds those that it lacks. Small tensors pass through."""

    def __init__(self, source: WeightSource, packed: Packed) -> None:
        self.name = source.name
        self._source = source
        self._packed = packed

    def matrix(self, outputs: Mapping[str, int], inputs: int, rows: Rows = None) -> Matrix:
        call = "matrix", list(outputs.items()), inputs
        return self._once(call, rows, lambda: [self._source.matrix(outputs, inputs, rows)])[0]

    def experts(self, weights: ExpertWeights, rows: Rows = None) -> Iterator[Matrix]:
        return iter(self._once(weights, rows, lambda: self._source.experts(weights, rows)))

    def table(self, name: str, tokens: range, columns: int) -> Matrix:
        call = "table", name, tokens, columns
        return self._once(call, None, lambda: [self._source.table(name, tokens, columns)])[0]

    def dense(self, name: str, outputs: int, inputs: int, rows: Rows = None) -> Tensor:
        return self._source.dense(name, outputs, inputs, rows)

    def vector(self, name: str, *shape: int) -> Tensor:
        return self._source.vector(name, *shape)

    def has_table(self, name: str) -> bool:
        return self._source.has_table(name)

    def equal_tables(self, first: str, second: str) -> bool:
        return self._source.equal_tables(first, second)

    def _once(self, call: object, rows: Rows, pack: Callable[[], Iterable[Matrix]]) -> list[Matrix]:
        key = digest_value([call, None if rows is None else rows.tolist()])
        if key not in self._packed:
            self._packed[key] = list(pack())
        return self._packed[key]
