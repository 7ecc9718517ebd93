"""Judges a kernel's result against the expected one."""

import torch
from torch import Tensor

# Sixteen times the largest error of one rounding to 16 bits. Float32 allows for long sums and for
# fast exponentials.
TOLERANCES = {torch.float32: 1e-3, torch.float16: 2**-7, torch.bfloat16: 2**-4, torch.int8: 2**-4}
_SMALLEST_ROW = 1e-2  # Below this size errors count as absolute, since float16 underflows.


def relative_error(actual: Tensor, expected: Tensor, usual_size: float = 0.0) -> float:
    """Return the largest difference, relative to the expected value plus the RMS of its row.

    No row counts as smaller than `usual_size`. The error is NaN if `actual` is not finite.
    Integers must be equal, so any difference between them counts as 1.
    """
    if not expected.is_floating_point():
        return float(not torch.equal(actual, expected))
    if not actual.isfinite().all():
        return torch.nan
    expected = expected.float()
    row_size = expected.square().mean(-1, keepdim=True).sqrt()
    row_size.clamp_(min=max(_SMALLEST_ROW, usual_size))
    return float(((actual.float() - expected).abs() / (expected.abs() + row_size)).max())


def exact_in_fp8(x: Tensor, static_scale: float | None = None) -> Tensor:
    """Turn normal random rows into inputs that lose nothing when a matmul rounds them to FP8.

    Every 128 of them get FP8's largest value, so that any scale taken from them is the same.
    """
    codes = (64 * x).clamp(-448, 448).to(torch.float8_e4m3fn).to(x.dtype)
    codes[:, ::128] = 448
    return codes * (static_scale or 1 / 64)


def describe_error(error: float, tolerance: float) -> str | None:
    """Return why a result with this `relative_error` is wrong, or None if it is right."""
    if error <= tolerance:
        return None
    if error > tolerance:
        return (
            f"its result differs from the reference by {error:.2g}, where rounding explains at "
            f"most {tolerance:.2g}"
        )
    return "its result holds NaN or infinity"
