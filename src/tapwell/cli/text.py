"""Plain text for a terminal."""

import re
from collections.abc import Collection, Sequence
from unicodedata import combining, east_asian_width


def printable(text: str) -> str:
    """Control characters are spelled out, so that an API's text cannot steer the terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(0 if combining(letter) else 2 if east_asian_width(letter) in "WF" else 1 for letter in text)


def grid(header: Sequence[str], rows: Sequence[Sequence[str]], right_aligned: Collection[int] = ()) -> str:
    lines = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(_width, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])

    def pad(index: int, cell: str) -> str:
        gap = " " * (widths[index] - _width(cell))
        return gap + cell if index in right_aligned else cell + gap

    return "".join("  ".join(pad(*entry) for entry in enumerate(line)).rstrip() + "\n" for line in lines)
