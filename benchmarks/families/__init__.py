"""The families of cases, one to a file, in the order of the report."""

FAMILIES = (
    "products",
    "symbolic",
    "float32",
    "unaligned",
    "fusion",
    "formats",
    "quantised",
    "rows",
    "chains",
    "schedules",
    "tiles",
    "experts",
    "convolution",
    "decode",
    "prefill",
    "models",
    "training",
    "networks",
    "host",
    "builds",
)
