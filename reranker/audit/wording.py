"""How numbers and names read in findings, in the terminal and in the report."""

import re
from math import floor, isnan

from reranker.audit.measures.estimates import FOUR_FIFTHS

UNDEFINED = "n/a"
CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")  # of terminals, direction
STAGE_PHRASES = {
    "retrieval": "retrieval alone",
    "model": "the model",
    "fair": "the fair stage",
    "served": "the served order",
}


def number(value: float, digits: int = 2) -> str:
    return UNDEFINED if isnan(value) else f"{round(value, digits) + 0.0:,.{digits}f}"  # no "-0.00"


def ratio_text(value: float, line: float = FOUR_FIFTHS) -> str:
    """Two digits, unless rounding would lift a value that misses the line onto it."""
    return f"{floor(value * 1e4) / 1e4:g}" if value < line <= round(value, 2) else number(value)


def percent(value: float) -> str:
    if isnan(value):
        return UNDEFINED
    return f"{value:.1%}" if 0 < abs(value) < 0.1 or 0.995 <= value < 0.9995 else f"{value:.0%}"


def interval(low: float, high: float, digits: int = 2) -> str:
    return "" if isnan(low) else f"{number(low, digits)} to {number(high, digits)}"


def counted(count: float, one: str, many: str = "") -> str:
    return f"{count:,.0f} {one if count == 1 else many or one + 's'}"


def stage_phrase(stage: str) -> str:
    return STAGE_PHRASES.get(stage, stage)


def quoted(name: object) -> str:
    return f"“{shortened(name)}”"


def shortened(name: object, most: int = 60) -> str:
    """Users' text, cut to length, with control characters spelled out so that none acts."""
    text = str(name)
    text = text if len(text) <= most else f"{text[: most - 1]}…"
    return CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), text)
