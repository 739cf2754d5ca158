"""The precision in which an op may be computed, as its recorded test case declares it.

A dtype's `size` counts bytes. Its `eps` is the distance from 1 to its next value, so a larger `eps` is less precise.
"""

from typing import NamedTuple, Self

from optrace.model.dtypes import DTYPES, DType, dtype_named

# TF32 is float32 whose factors are reduced to 10 bits of mantissa for a matrix product. Triton cuts the other bits off,
# and does not round. That doubles each error and gives all errors the same sign, so it has a larger `eps`.
TFLOAT32_KINDS = {
    "tfloat32": DTYPES["float32"]._replace(name="tfloat32", eps=2.0**-10),
    "truncated_tfloat32": DTYPES["float32"]._replace(name="truncated_tfloat32", eps=3 * 2.0**-10),
}


class Arithmetic(NamedTuple):
    """The dtypes, other than an output's own, to which a correct kernel may round intermediate values."""

    compute_dtype: str | None = None  # a float dtype that the case declares, or a kind of TF32 if that was allowed
    widest_input_dtype: str | None = None  # the most precise dtype among the float inputs
    half_input_dtype: str | None = None  # the least precise 16-bit dtype among the inputs
    autocast_dtype: str | None = None  # the 16-bit dtype to which the framework casts the factors of matrix products
    # whether `compute_dtype` is not declared, but was set because matrices are multiplied in it
    is_at_precision_of_products: bool = False

    @property
    def product_dtype(self) -> DType | None:
        """The 16-bit dtype in which the call may multiply matrices, if there is one."""
        name = self.autocast_dtype or self.half_input_dtype
        return DTYPES[name] if name else None

    @property
    def multiplies_in_16_bits(self) -> bool:
        """Whether matrix products in 16 bits are the reason for any lower precision."""
        return self.is_at_precision_of_products or self.autocast_dtype is not None

    def with_16_bit_products(self) -> Self:
        """Return the arithmetic of an output that has the errors of matrix products in `product_dtype`."""
        return self._replace(
            compute_dtype=self.autocast_dtype or self.half_input_dtype, is_at_precision_of_products=True
        )

    def precision_of(self, dtype: DType) -> DType:
        """Return `dtype`, with the precision of `compute_dtype` if that is lower."""
        if self.compute_dtype is None or not dtype.is_float_or_complex:
            return dtype
        is_tfloat32 = self.compute_dtype in TFLOAT32_KINDS
        declared = TFLOAT32_KINDS[self.compute_dtype] if is_tfloat32 else dtype_named(self.compute_dtype)
        if declared.eps <= dtype.eps or (is_tfloat32 and dtype.eps < DTYPES["float32"].eps):
            return dtype
        return dtype._replace(eps=declared.eps, smallest_normal=max(dtype.smallest_normal, declared.smallest_normal))

    def may_sum_in_16_bits(self, dtype: DType) -> bool:
        """Return whether the running sums of an output of `dtype` may be kept in 16 bits.

        That is so if the case declares a 16-bit dtype that is no more precise than the output's. Matrix products in 16
        bits, as under autocast, still keep their sums in float32.
        """
        if self.compute_dtype in (None, *TFLOAT32_KINDS) or not dtype.is_float_or_complex:
            return False
        if self.multiplies_in_16_bits:
            return False
        declared = dtype_named(str(self.compute_dtype))
        return declared.size == 2 and declared.eps >= dtype.eps


PLAIN_ARITHMETIC = Arithmetic()
