"""Counts in messages."""


def format_count(count: int, noun: str) -> str:
    """Return `1 speaker` or `2 speakers`, for a noun with a regular plural."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
