"""The exceptions that users catch."""

import tvm_ffi


@tvm_ffi.register_error
class DescriptorError(ValueError):
    """An instruction, shared-memory or tensor-map descriptor breaks a hardware rule."""


@tvm_ffi.register_error
class ScheduleError(ValueError):
    """A plan or a tile program asks for something that cannot be built."""


@tvm_ffi.register_error
class ProtocolError(RuntimeError):
    """The verifier or the simulator's checkers found a race, or a fault in the use of a barrier."""


class Unsupported(Exception):
    """Why a function takes the fallback. The pipeline catches it, and `explain` shows it."""
