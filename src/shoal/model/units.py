"""Numbers, sizes and durations as people write them. Mistakes raise `ValueError`."""

import re

from shoal.model.resources import MAX_MEMORY
from shoal.model.text import shown

MAX_SECONDS = 10**11  # about 3,000 years, which leaves room for Unix times

_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?"
_MAX_LENGTH = 100
_SECONDS = {
    name: seconds
    for names, seconds in (
        ("ms msec millisecond milliseconds", 0.001),
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hrs hour hours", 3600),
        ("d day days", 86400),
        ("w week weeks", 7 * 86400),
    )
    for name in names.split()
}


def _text(value: object) -> str:
    text = str(value).strip().lower()
    return text if len(text) <= _MAX_LENGTH else ""


def _within(amount: float, limit: int, value: object) -> float:
    if amount > limit:
        raise ValueError(f"{shown(value)} is too large.")
    return amount


def parse_number(value: object) -> float:
    """A finite number that is not negative."""
    if not re.fullmatch(rf"\+?{_NUMBER}", text := _text(value)):
        raise ValueError(f"{shown(value)} is not a number of 0 or more.")
    return _within(float(text), MAX_MEMORY, value)


def parse_size(value: object) -> int:
    """Bytes. As in Slurm and Docker, `4G`, `4GB` and `4GiB` all mean 4 x 1024^3."""
    match = re.fullmatch(rf"({_NUMBER})\s*(?:([kmgtp])i?b?|b|bytes?)?", _text(value))
    if not match:
        raise ValueError(f"{shown(value)} is not a size. Write bytes, or an amount like 512MiB or 16GiB.")
    return int(_within(float(match[1]) * 1024 ** " kmgtp".index(match[2] or " "), MAX_MEMORY, value))


def parse_duration(value: object) -> float:
    """Seconds, from a bare number, `90m`, `1h30m`, `1:30:00` or Slurm's `2-12:00:00`."""
    text = _text(value)
    part = rf"({_NUMBER})\s*([a-z]+)[\s,]*"
    if re.fullmatch(_NUMBER, text):
        seconds = float(text)
    elif clock := re.fullmatch(r"(?:(\d+)(?:-|\s*d(?:ays?)?,?\s*))?(\d+):([0-5]?\d):([0-5]?\d(?:\.\d+)?)", text):
        seconds = sum(float(n or 0) * unit for n, unit in zip(clock.groups(), (86400, 3600, 60, 1), strict=True))
    elif re.fullmatch(r"\d+:\d\d", text):
        raise ValueError(f"{shown(value)} could be hours or minutes. Write {text}:00 for hours, 0:{text} for minutes.")
    elif (parts := re.findall(part, text)) and not re.sub(part, "", text) and all(u in _SECONDS for _, u in parts):
        seconds = sum(float(n) * _SECONDS[unit] for n, unit in parts)
    else:
        raise ValueError(f"{shown(value)} is not a duration. Write seconds, or a time like 90m, 8h or 1:30:00.")
    return _within(seconds, MAX_SECONDS, value)


def format_size(size: float) -> str:
    power = min(5, max(0, (int(size).bit_length() - 1) // 10))
    return f"{size / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB', 'PiB')[power]}"


def format_duration(seconds: float) -> str:
    """The two largest units, as in `3h 20m`."""
    if seconds < 59.95:
        return f"{seconds:.3g}s"
    for large, size, small, step in (("m", 60, "s", 1), ("h", 60, "m", 60), ("d", 24, "h", 3600)):
        whole, rest = divmod(round(seconds / step), size)
        text = f"{whole}{large} {rest}{small}" if rest else f"{whole}{large}"
        if whole < (60 if large == "m" else 24):
            break
    return text
