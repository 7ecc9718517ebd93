"""Records a forward pass of transformers' modules on the CPU, and replays it without them.

For a small step, the modules' Python takes longer than the matmuls. So a pass that recurs is taped:
its torch operations and kernel launches are noted, its temporary tensors get fixed buffers, and its
views are dropped. A replay gives the same bits. A pass that reads a value on the host is never
replayed, since its operations may depend on that value.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ....kernels.interface import Kernels

aten = torch.ops.aten

_PLAIN_RUNS = 2  # a pass is taped only after this many runs, since taping takes several runs' time
_DEPEND_ON_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_ALLOCATIONS = (aten.empty, aten.empty_like, aten.new_empty)
# These can write to a given tensor. Any other operation's result is copied.
_TAKE_OUT: dict[Any, Callable] = {
    aten.add.Tensor: torch.add,
    aten.sub.Tensor: torch.sub,
    aten.mul.Tensor: torch.mul,
    aten.neg.default: torch.neg,
    aten.cat.default: torch.cat,
}

_taping: ContextVar["_Tape | None"] = ContextVar("taping", default=None)


def launch(kernel: Callable, *args: Any) -> None:
    """Call a kernel, and note the call if a pass is being taped."""
    if tape := _taping.get():
        tape.launch(kernel, args)
    else:
        kernel(*args)


class Buffers:
    """The memory for temporary tensors, which all of one model's tapes share."""

    def __init__(self) -> None:
        self._by_size: dict[int, list[Tensor]] = defaultdict(list)

    def get(self, size: int, index: int) -> Tensor:
        buffers = self._by_size[size]
        if index == len(buffers):
            buffers.append(torch.empty(size, dtype=torch.uint8))
        return buffers[index]


class RecurringPass:
    """A forward pass over inputs that keep their addresses. Calling it runs or replays it."""

    def __init__(self, run: Callable[[], None], kernels: Kernels, buffers: Buffers) -> None:
        self._run = run
        self._kernels = kernels
        self._buffers = buffers
        self._runs = 0

    def __call__(self) -> None:
        self._runs += 1
        if self._runs != _PLAIN_RUNS + 1:
            self._run()
            return
        tape = _Tape(self._kernels)
        previous = _taping.set(tape)
        try:
            with _HostReads(tape), tape:
                self._run()
        finally:
            _taping.reset(previous)
        if tape.can_replay:
            self._run = tape.replay(self._buffers)


@dataclass(eq=False)
class _Temporary:
    """Memory that the pass allocated."""

    size: int  # in bytes, rounded up to a power of two so that buffers can be reused
    last_use: int = 0
    index: int | None = None  # which buffer of that size it has


@dataclass(frozen=True)
class _View:
    """A tensor in a temporary's memory."""

    memory: _Temporary
    dtype: torch.dtype
    geometry: tuple  # the arguments of `as_strided`


@dataclass(frozen=True)
class _Call:
    function: Callable
    arguments: Any  # positional and keyword ones, with a `_View` for each temporary tensor
    is_kernel: bool


class _Tape(TorchDispatchMode):
    """Notes what one run of a pass does."""

    def __init__(self, kernels: Kernels) -> None:
        super().__init__()
        self.can_replay = True
        self._kernels = kernels
        self._calls: list[_Call] = []
        self._temporaries: dict[int, _Temporary] = {}  # by address; a reused address is overwritten
        self._is_in_kernel = False

    def launch(self, kernel: Callable, args: tuple) -> None:
        self._is_in_kernel = True
        kernel(*args)
        self._is_in_kernel = False
        self._note(kernel, args, {}, is_kernel=True)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if self._is_in_kernel:
            return result
        outputs = list(_tensors(result))
        inputs = set(map(_address, _tensors((args, kwargs))))
        if not outputs or _DEPEND_ON_VALUES.intersection(func.tags):
            self.can_replay = False
        elif func is aten.lift_fresh.default:  # a constant, as from `torch.tensor`
            self._temporaries.pop(_address(result), None)
        elif func._schema.is_mutable:
            self.can_replay &= all(_address(output) in self._temporaries for output in outputs)
            self._note(func, args, kwargs)
        elif not inputs.issuperset(map(_address, outputs)):  # otherwise the outputs are views
            for output in outputs:
                size = 1 << max(6, (output.untyped_storage().nbytes() - 1).bit_length())
                self._temporaries[_address(output)] = _Temporary(size)
            if func.overloadpacket not in _ALLOCATIONS:
                self._note_operation(func, args, kwargs, outputs)
        return result

    def _note_operation(self, func: Any, args: tuple, kwargs: dict, outputs: list[Tensor]) -> None:
        """Note an operation that makes new tensors. The kernels do a plain sum or product."""
        out = outputs[0]
        is_arithmetic = func in (aten.add.Tensor, aten.mul.Tensor) and not kwargs
        if is_arithmetic and all(_is_plain_like(x, out) for x in (*args, out)):
            x, y, out = (tensor.view(-1, out.shape[-1]) for tensor in (*args, out))
            if func is aten.add.Tensor:
                self._note(self._kernels.add_scaled, (x, 1.0, out, y), {}, is_kernel=True)
            else:
                self._note(self._kernels.activate, (x, "identity", out, y), {}, is_kernel=True)
        elif func in _TAKE_OUT:
            self._note(_TAKE_OUT[func], args, kwargs | {"out": out})
        else:
            self._note(partial(_copy_results, func), (outputs, *args), kwargs)

    def _note(self, function: Callable, args: tuple, kwargs: dict, is_kernel: bool = False) -> None:
        def view(tensor: Tensor) -> Tensor | _View:
            if (memory := self._temporaries.get(_address(tensor))) is None:
                return tensor
            memory.last_use = len(self._calls)
            geometry = tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
            return _View(memory, tensor.dtype, geometry)

        self._calls.append(_Call(function, tree_map_only(Tensor, view, (args, kwargs)), is_kernel))

    def replay(self, buffers: Buffers) -> Callable[[], None]:
        """Return a function that repeats the pass."""
        calls = list(self._bound_calls(buffers))

        def launches() -> None:
            for is_kernel, run in groupby(calls, lambda call: call[0]):
                work = partial(_call_all, [function for _, function in run])
                work() if is_kernel else self._kernels.call(work)

        return torch.inference_mode()(self._kernels.record(launches))

    def _bound_calls(self, buffers: Buffers) -> Iterator[tuple[bool, Callable[[], object]]]:
        """Give each temporary a buffer until its last use, and yield the calls on those."""
        taken: dict[int, set[int]] = defaultdict(set)  # the buffers in use, by their size
        live: list[_Temporary] = []

        def tensor(view: _View) -> Tensor:
            memory = view.memory
            if memory.index is None:
                indices = taken[memory.size]
                memory.index = min(set(range(len(indices) + 1)) - indices)
                indices.add(memory.index)
                live.append(memory)
            typed = buffers.get(memory.size, memory.index).view(view.dtype)
            return typed.as_strided(*view.geometry)

        for number, call in enumerate(self._calls):
            args, kwargs = tree_map_only(_View, tensor, call.arguments)
            yield call.is_kernel, partial(call.function, *args, **kwargs)
            for memory in [memory for memory in live if memory.last_use <= number]:
                taken[memory.size].discard(memory.index)
                live.remove(memory)


class _HostReads(TorchFunctionMode):
    """Notices the reads of a tensor's values that torch's dispatcher does not see."""

    def __init__(self, tape: _Tape) -> None:
        super().__init__()
        self._tape = tape

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if func.__name__ in ("tolist", "numpy", "__array__", "tensor_split"):
            self._tape.can_replay = False
        return func(*args, **kwargs or {})


def _tensors(values: Any) -> Iterator[Tensor]:
    return (value for value in tree_leaves(values) if isinstance(value, Tensor))


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _is_plain_like(x: Any, other: Tensor) -> bool:
    if not isinstance(x, Tensor) or x.shape != other.shape:
        return False
    return x.dtype == torch.float32 and x.ndim > 0 and x.numel() > 0 and x.is_contiguous()


def _copy_results(func: Callable, outputs: list[Tensor], /, *args: Any, **kwargs: Any) -> None:
    results = func(*args, **kwargs)
    for output, result in zip(outputs, [results] if isinstance(results, Tensor) else results):  # noqa: B905
        output.copy_(result)


def _call_all(functions: list[Callable[[], object]]) -> None:
    for function in functions:
        function()
