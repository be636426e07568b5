"""The stock path: right, if not fast, for every function that we do not accelerate."""

from tvm_tirx.stock.lower import is_explicit_tirx, lower_stock

__all__ = ["is_explicit_tirx", "lower_stock"]
