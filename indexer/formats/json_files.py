"""Stream the objects of a JSON Lines file, a JSON array, or objects written one after another."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import msgspec

from indexer.basics.files import MAX_RECORD_CHARACTERS, Reject, open_text, read_lines
from indexer.errors import EvenrankError

# (line, object, its text on one line)
JsonRecord = tuple[int, dict[str, Any], str]

_CHUNK = 2**16
_BETWEEN_OBJECTS = re.compile(r"[\s,]*")
_UNFINISHED_FIRST_LINE = re.compile(r'\{(\s*\n|.*[,\[{] *\n\s*["\]}])')
_decode = msgspec.json.Decoder().decode
# Python and pandas write NaN for a missing number, though JSON has no such word.
_lenient = json.JSONDecoder(parse_constant=lambda word: None if word == "NaN" else float(word))


def _plain_value(value: Any) -> Any:
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    for method in ("isoformat", "tolist"):
        if hasattr(value, method):
            return getattr(value, method)()
    raise TypeError(f"a value of type {type(value).__name__} cannot be written as JSON")


# It takes dates, decimals and NumPy or pandas values too. NaN becomes null.
to_json = msgspec.json.Encoder(decimal_format="number", enc_hook=_plain_value).encode


def read_json(path: Path, reject: Reject) -> Iterator[JsonRecord]:
    with open_text(path) as text:
        start = text.read(_CHUNK).lstrip()
        text.seek(0)
        spans_lines = start.startswith("[") or _UNFINISHED_FIRST_LINE.match(start)
        values = _spanning_values(text, path) if spans_lines else _line_values(text, path, reject)
        for line, value, raw in values:
            if type(value) is dict:
                yield line, value, raw
            else:
                reject(line, f"expected a JSON object, but found {raw.strip()[:40]}.")


def _line_values(text: IO[str], path: Path, reject: Reject) -> Iterator[tuple[int, Any, str]]:
    for number, line in enumerate(read_lines(text, path), 1):
        try:
            value = _decode(line)
        except (msgspec.DecodeError, RecursionError) as error:
            if line.isspace():
                continue
            try:
                value = _lenient.decode(line)
                line = to_json(value).decode()
            except UnicodeEncodeError:
                reject(number, r"a \ud... escape is half of a character. Remove or complete it.")
                continue
            except (ValueError, RecursionError):
                problem = "this is a Markdown fence" if line.startswith("```") else error
                reject(number, f"{problem}. Each line must be one JSON object.")
                continue
        yield number, value, line.rstrip()


def _spanning_values(text: IO[str], path: Path) -> Iterator[tuple[int, Any, str]]:
    buffer, at, line = "", 0, 1
    in_array = False
    while True:
        start = _BETWEEN_OBJECTS.match(buffer, at).end()  # type: ignore[union-attr]
        line += buffer.count("\n", at, start)
        at = start
        if buffer.startswith("]" if in_array else "[", at):
            in_array, at = not in_array, at + 1
            continue
        try:
            value, end = _lenient.raw_decode(buffer, at)
            raw = buffer[at:end].replace("\n", " ")
            if "NaN" in raw or "Infinity" in raw:
                raw = to_json(value).decode()
        except json.JSONDecodeError as error:
            # The object may only be cut off by the buffer's end; doubling keeps this linear.
            pending = len(buffer) - at
            more = text.read(max(_CHUNK, pending)) if pending < MAX_RECORD_CHARACTERS else ""
            if more:
                buffer, at = buffer[at:] + more, 0
                continue
            if not pending and not in_array:
                return
            line += buffer.count("\n", at, error.pos)
            problem = error.msg if pending else "The array is never closed"
            if pending >= MAX_RECORD_CHARACTERS:
                problem += f", or an object has over {MAX_RECORD_CHARACTERS:,} characters"
            raise EvenrankError(
                f"{path}, line {line}: not valid JSON. {problem}. "
                "Give an array of objects, or one object per line."
            ) from error
        except (ValueError, RecursionError) as error:
            raise EvenrankError(f"{path}, line {line}: cannot read this JSON ({error}).") from error
        yield line, value, raw
        line += buffer.count("\n", at, end)
        at = end
