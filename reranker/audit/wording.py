"""How numbers and names read in findings, in the terminal and in the report."""

import re
import unicodedata
import zlib
from collections.abc import Sequence
from math import floor, isfinite, isnan

from reranker.audit.rules import FOUR_FIFTHS

UNDEFINED, BLANK = "n/a", "(blank)"
MAX_NAME, MAX_QUERY = 500, 10_000
CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")  # of terminals, direction
STAGE_PHRASES = {
    "retrieval": "retrieval alone",
    "model": "the model",
    "fair": "the fair stage",
    "served": "the served order",
    "ranking": "the ranking",
}


def number(value: float, digits: int = 2) -> str:
    return UNDEFINED if isnan(value) else f"{round(value, digits) + 0.0:,.{digits}f}"  # no "-0.00"


def ratio_text(value: float, line: float = FOUR_FIFTHS) -> str:
    """Two digits, unless rounding would lift a value that misses the line onto it."""
    return number(floor(value * 100) / 100 if value < line <= round(value, 2) else value)


def percent(value: float) -> str:
    if isnan(value):
        return UNDEFINED
    is_small, is_nearly_all = 0 < abs(value) < 0.1, 0.995 <= value < 0.9995
    return f"{value:.1%}" if is_small or is_nearly_all else f"{value:.0%}"


def interval(low: float, high: float, digits: int = 2) -> str:
    if isnan(low):
        return ""
    return number(low, digits) + (f" to {number(high, digits)}" if isfinite(high) else " or more")


def counted(count: float, one: str, many: str = "") -> str:
    return f"{count:,.0f} {one if count == 1 else many or one + 's'}"


def change(value: float) -> str:
    return f"{'+' if value >= 0.0005 else ''}{percent(round(value, 3) + 0.0)}"


def listed(items: Sequence[str], most: int = 5) -> str:
    """Some items as words: "a, b and c", or "a, b and 7 more" when they are many."""
    if len(items) > most:
        items = [*items[:most], f"{len(items) - most:,} more"]
    *others, last = items
    return f"{', '.join(others)} and {last}" if others else last


def lowered(sentence: str) -> str:
    return sentence[0].lower() + sentence[1:]


def stage_phrase(stage: str) -> str:
    return STAGE_PHRASES.get(stage) or isolated(stage)


def quoted(name: object) -> str:
    return f"“{isolated(name)}”"


def isolated(name: object, most: int = MAX_NAME) -> str:
    """Users' text, made safe to print: no control character acts, and it reorders no figure."""
    text = str(name)
    if len(text) > most:  # the checksum keeps two such texts apart
        text = f"{text[:most]}… #{zlib.crc32(text.encode(errors='replace')):08x}"
    text = CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), text)
    if any(unicodedata.bidirectional(letter) in ("R", "AL", "AN") for letter in text):
        return f"\N{FIRST STRONG ISOLATE}{text}\N{POP DIRECTIONAL ISOLATE}"
    return text
