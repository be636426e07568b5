"""The simulator has a trap, but no assertion with a reason."""

from collections.abc import Iterator
from contextlib import contextmanager

import tvm_ffi
from tvm import ir, tirx
from tvm.script import tirx as T

from ..backend.cuda.assertion import reason_of

# Its own MMA may meet a negative scale before our check does.
_FAILURES = "GPU assertion condition failed", "sets the padding MSB"


@contextmanager
def assertions_raised(kernel: tirx.PrimFunc) -> Iterator[tirx.PrimFunc]:
    """The kernel to run in the block, where a failed assertion then raises its reason."""
    reasons: set[str] = set()

    def trap(call: ir.Call) -> ir.Expr:
        if (reason := reason_of(call)) is None:
            return call
        reasons.add(reason)
        return T.cuda.trap_when_assert_failed(False)

    try:
        yield kernel.with_body(tvm_ffi.structural_map(kernel.body, (ir.Call, trap)))
    except RuntimeError as error:
        if reasons and any(failure in str(error) for failure in _FAILURES):
            raise ValueError(" Or ".join(sorted(reasons))) from None
        raise
