"""Keeping users' text as text wherever it is shown."""

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def printable(text: str) -> str:
    """For a terminal or a comment: line breaks and control characters are spelled out."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def shown(value: object) -> str:
    """For a message: quoted, escaped and short."""
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def to_cell(text: str) -> str:
    """For a CSV file: an apostrophe stops a spreadsheet from running the text as a formula."""
    return f"'{text}" if text.startswith(_FORMULA_STARTS) else text


def from_cell(text: str) -> str:
    return text[1:] if text.startswith("'") and text[1:].startswith(_FORMULA_STARTS) else text


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
