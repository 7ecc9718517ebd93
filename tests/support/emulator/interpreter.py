"""Runs Triton kernels in Triton's interpreter, with every load and store checked for bounds.

TRITON_INTERPRET would have to be set before anything imports Triton, and would keep the same
process from compiling. The patches here last for one launch. They also mend the interpreter's
bfloat16, its FP8 and its loops under NumPy 2.4, and give it the PTX that the kernels inline.
"""

from functools import cache, partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction
from triton.tools.tensor_descriptor import TensorDescriptor

from .process import KernelFault, extent

_BUILDER = interpreter.interpreter_builder
_patch_language = interpreter._patch_lang
_NARROW = {tl.bfloat16: torch.bfloat16, tl.float8e4nv: torch.float8_e4m3fn}  # NumPy has neither.


def interpret(kernel, grid, values, constants):
    assert 0 < grid[0] < 2**31 and all(0 < size < 2**16 for size in grid[1:])
    flat = (each for value in values for each in (value if type(value) is tuple else (value,)))
    flat = (value.base if isinstance(value, TensorDescriptor) else value for value in flat)
    extents = np.array([extent(value) for value in flat if torch.is_tensor(value)], np.uint64)

    def checked(access, mask_at):
        def run(pointers, *rest, **options):
            used = pointers.data[
                np.broadcast_to(np.asarray(rest[mask_at].data, bool), pointers.data.shape)
            ]
            if used.size and not any((extents[:, 0] <= used.min()) & (used.max() < extents[:, 1])):
                raise KernelFault("an access is out of bounds")
            return access(pointers, *rest, **options)

        return run

    def patched(_):
        scope = interpreter._LangPatchScope()
        for target, name, value in _patches():
            scope.set_attr(target, name, value)
        scope.set_attr(_BUILDER, "create_masked_load", checked(_BUILDER.create_masked_load, 0))
        scope.set_attr(_BUILDER, "create_masked_store", checked(_BUILDER.create_masked_store, 1))
        return scope

    # Padding rows compute on whatever they find.
    with mock.patch.object(interpreter, "_patch_lang", patched), np.errstate(all="ignore"):
        _interpreted(kernel.fn)[grid](*values, **constants)


_interpreted = cache(interpreter.InterpretedFunction)


@cache
def _patches():
    """(target, name, value). Triton takes milliseconds to work out its own, so they are kept."""
    patches = []
    for function in (interpret, tl.standard.zeros.fn):  # one sees `tl`, the other `tl.core`
        scope = _patch_language(function)
        patches += [(target, name, getattr(target, name)) for target, name, _ in scope._changes]
        scope.restore()
    return [
        *patches,
        (JITFunction, "__call__", lambda self, *a, **k: _interpreted(self.fn).rewrite()(*a, **k)),
        (tl.tensor, "__index__", lambda self: self.handle.data.item()),
        (_BUILDER, "create_dot", _dot),
        (_BUILDER, "cast_impl", _cast),
        (_BUILDER, "create_fp_to_fp", lambda source, target, _: _cast(source, target)),
        (_BUILDER, "create_inline_asm", _inline_ptx),
    ]


def _widened(handle):
    if (dtype := _NARROW.get(handle.dtype.scalar)) is None:
        return handle
    numbers = torch.tensor(handle.data).view(dtype)
    return interpreter.TensorHandle(numbers.float().numpy(), tl.float32)


def _dot(a, b, sums, *_):
    """As the tensor cores do it: 16 products at a time join a sum, whatever the tile's shape."""
    assert min(*a.data.shape, *b.data.shape) >= 16
    left, right = (_widened(each).data.astype(np.float64) for each in (a, b))
    total = sums.data
    for at in range(0, len(right), 16):
        total = (total + left[:, at : at + 16] @ right[at : at + 16]).astype(np.float32)
    return interpreter.TensorHandle(total, tl.float32)


def _cast(source, target):
    if (dtype := _NARROW.get(target.scalar)) is None:
        return type(_BUILDER).cast_impl(_BUILDER, _widened(source), target)
    numbers = torch.tensor(_widened(source).data)
    if dtype == torch.float8_e4m3fn:
        rounded = numbers.clamp(-448, 448).to(dtype).view(torch.uint8)  # A GPU saturates.
    else:
        rounded = numbers.to(dtype).view(torch.uint16)
    return interpreter.TensorHandle(rounded.numpy(), target.scalar)


def _inline_ptx(text, constraints, handles, *_):
    operands = np.broadcast_arrays(*(handle.data.view(np.uint32) for handle in handles))
    result = _PTX[text.split()[0]](*operands)
    return SimpleNamespace(get_result=lambda _: interpreter.TensorHandle(result, tl.uint32))


def _fma_of_pairs(dtype, *operands):
    a, b, c = (torch.tensor(each).contiguous().view(dtype).double() for each in operands)
    return (a * b + c).to(dtype).view(torch.uint32).numpy()


def _rounded_pair(dtype, numbers):
    rounded = torch.tensor(numbers).view(torch.float32).to(dtype).view(torch.uint16)
    return rounded.numpy().astype(np.uint32) * 0x10001


def _permuted_bytes(low, high, selectors):
    both, result = high.astype(np.uint64) << 32 | low, np.zeros(low.shape, np.uint32)
    for place in range(4):
        nibble = selectors >> 4 * place
        byte = (both >> 8 * (nibble & 7) & 255).astype(np.uint32)
        result |= np.where(nibble & 8, (byte >> 7) * 255, byte) << 8 * place
    return result


_PTX = {
    "fma.rn.f16x2": partial(_fma_of_pairs, torch.float16),
    "fma.rn.bf16x2": partial(_fma_of_pairs, torch.bfloat16),
    "cvt.rn.f16x2.f32": partial(_rounded_pair, torch.float16),  # with one number for both halves
    "cvt.rn.bf16x2.f32": partial(_rounded_pair, torch.bfloat16),
    "lop3.b32": lambda a, b, c: a & b | c,  # the table 0xEA
    "prmt.b32": _permuted_bytes,
}
