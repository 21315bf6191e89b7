"""Whether a kernel's result equals its reference's, up to rounding."""

import torch

# Error allowed, as a share of the expected value plus the tensor's typical size. A fused kernel
# rounds at other places than its reference, which is worth a few units in the last place.
_TOLERANCE = {
    torch.bfloat16: 2**-5,  # 4 units of 2**-7
    torch.float16: 2**-8,  # 4 units of 2**-10
    torch.float32: 2**-13,  # long sums in another order, and approximate exp and rsqrt
    torch.float64: 2**-30,
}


def mismatch(actual: torch.Tensor, expected: torch.Tensor, share: float = 0) -> str | None:
    """None when `actual` is right, else one line that says how it differs.

    `expected` may have a wider floating type. Integers must be equal, except that int8, which
    holds quantised values, may round to the neighbour. `share` is the error allowed to a result
    that went through several roundings.
    """
    if actual.shape != expected.shape:
        return f"shape {tuple(actual.shape)} instead of {tuple(expected.shape)}"
    got, want = actual.detach().cpu(), expected.detach().cpu()
    if got.is_floating_point():
        tolerance = share or _TOLERANCE[got.dtype]
        got, want = got.double(), want.double()
        finite = want[want.isfinite()]
        typical = float(finite.square().mean().sqrt()) if finite.numel() else 0.0
        wrong = ~torch.isclose(got, want, tolerance, tolerance * typical, equal_nan=True)
    elif got.dtype == torch.int8:
        wrong = (got.int() - want.int()).abs() > 1
    else:
        wrong = got != want
    if not wrong.any():
        return None
    first = tuple(wrong.nonzero()[0].tolist())
    return (
        f"{int(wrong.sum())} of {wrong.numel()} values differ, the first at {list(first)}: "
        f"{got[first].item():.6g} instead of {want[first].item():.6g}"
    )
