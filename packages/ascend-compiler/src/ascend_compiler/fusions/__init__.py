"""The built-in fusions."""

from ascend_compiler.fusions import (
    attention_inputs,
    matmul_reduce,
    norm,
    quantize,
    rotary,
    scaled_add,
    swiglu,
)

# Small fusions come first, because the larger ones match the operators that these leave.
BUILT_IN = (
    *norm.FUSIONS,
    *swiglu.FUSIONS,
    *quantize.FUSIONS,
    *rotary.FUSIONS,
    *attention_inputs.FUSIONS,
    *scaled_add.FUSIONS,
    *matmul_reduce.FUSIONS,
)
