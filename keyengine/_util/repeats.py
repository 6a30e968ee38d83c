"""How often a repeated warning is logged."""


def is_worth_logging(count: int) -> bool:
    """The 1st, 2nd, 4th, 8th and so on: a steady cause stays visible without flooding the log."""
    return count.bit_count() == 1
