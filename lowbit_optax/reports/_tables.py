"""Tables of text, and the folding of a long one."""

import re
from collections.abc import Sequence
from typing import NamedTuple

_SCREEN = 24  # lines
_NUMBER = re.compile(r"(\d+)")


class Line(NamedTuple):
    """The state of one parameter, or of several."""

    path: str
    formats: str
    bytes: int
    float32_bytes: int
    reason: str
    device_bytes: int


def aligned(lines: Sequence[Sequence[str]], sides: str) -> str:
    """Aligns cells in columns. A path with control characters in it is quoted, so that it stays text."""
    cells = [[cell if cell.isprintable() else repr(cell) for cell in line] for line in lines]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return "\n".join("  ".join(f"{x:{side}{n}}" for x, side, n in zip(line, sides, widths)).rstrip() for line in cells)


def fold(lines: list[Line], small: str) -> list[Line]:
    """At most a screen of lines with the same sums. Those whose reason is `small` become one."""
    if len(lines) <= _SCREEN:
        return lines
    repeats: dict[tuple[str, str, str], list[Line]] = {}
    for line in lines:
        if line.reason != small:
            repeats.setdefault((_NUMBER.sub("0", line.path), line.formats, line.reason), []).append(line)
    groups = list(repeats.values())
    by_size = sorted(groups, key=lambda group: sum(line.bytes for line in group), reverse=True)
    shown = by_size[: _SCREEN - 2]
    folded = [_sum(_pattern(group), group) for group in groups if group in shown]
    others = [line for group in by_size[len(shown) :] for line in group]
    for name, group in (("other", others), ("small", [line for line in lines if line.reason == small])):
        if group:
            folded.append(_sum(group[0].path if len(group) == 1 else f"{len(group)} {name} parameters", group))
    return folded


def _pattern(group: list[Line]) -> str:
    """The path of lines that differ only in their numbers, with a star for each number that varies."""
    pieces = zip(*(_NUMBER.split(line.path) for line in group))
    path = "".join(choices[0] if len(set(choices)) == 1 else "*" for choices in pieces)
    return path if len(group) == 1 else f"{path} ({len(group)})"


def _sum(path: str, group: list[Line]) -> Line:
    _, formats, sizes, float32_sizes, reasons, device_sizes = zip(*group)
    format, reason = (texts[0] if len(set(texts)) == 1 else "various" for texts in (formats, reasons))
    return Line(path, format, sum(sizes), sum(float32_sizes), reason, sum(device_sizes))
