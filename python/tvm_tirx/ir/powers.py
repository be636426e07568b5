"""Powers of two, of Python's integers."""


def next_power_of_2(n: int) -> int:
    """The least power of two that is at least `n`, which is a Python integer."""
    return 1 << max(n - 1, 0).bit_length()


def powers_up_to(most: int) -> list[int]:
    """From 1 upwards."""
    return [1 << power for power in range(most.bit_length())]
