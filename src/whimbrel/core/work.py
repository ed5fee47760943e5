"""The rule of thumb by which the scheduler and the router weigh a token."""


def doubling_position(width: int) -> int:
    """A layer spends about 24 x width^2 operations on a token, and 4 x width more for each earlier one."""
    return 6 * width
