"""Small tools for building, reading and rewriting TIRx."""

from .build import (
    Code,
    constant,
    divide,
    elected,
    is_elected,
    kept_rolled,
    local,
    pinned,
    ptx,
    seq,
    serial,
    unrolled,
    when,
)
from .operation import Operation, as_operation
from .rewrite import (
    collect,
    map_blocks,
    proves,
    renew_definitions,
    simplify,
    statements,
    substitute,
    variables,
)

__all__ = [
    "Code",
    "Operation",
    "as_operation",
    "collect",
    "constant",
    "divide",
    "elected",
    "is_elected",
    "kept_rolled",
    "local",
    "map_blocks",
    "pinned",
    "proves",
    "ptx",
    "renew_definitions",
    "seq",
    "serial",
    "simplify",
    "statements",
    "substitute",
    "unrolled",
    "variables",
    "when",
]
