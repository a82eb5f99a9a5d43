"""The field's formats that have no header: TREC qrels and runs, and RankLib or SVMlight files."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from indexer.basics.files import is_gzipped, named_format, open_text, read_lines
from indexer.errors import EvenrankError
from indexer.formats.numbers import PLAIN

BLOCK_CHARACTERS = 2**22
QRELS_LINE = rf"(?P<qid>\S+)\s+(?:[Qq]0|\d|\d\.\d)\s+(?P<docno>\S+)\s+(?P<label>{PLAIN})"
RUN_LINE = rf"(?P<qid>\S+)\s+(?:[Qq]0|\d+)\s+(?P<docno>\S+)\s+\d+\s+(?P<score>{PLAIN})\s+\S+"
SVMLIGHT_START = rf"{PLAIN}\s+(?i:qid|\d+):\S.*"
MAX_FEATURES = 5_000

_PAIR = rf"\d{{1,9}}:(?:{PLAIN}|(?i:nan))"
_HEAD = rf"(?P<label>{PLAIN})(?:\s+(?i:qid):(?P<qid>\S+))?"
_FORM = "`grade qid:1 1:0.5 2:0.25 # document`"
_KEYWORDS = re.compile(r"#\s*qid:\s*([^\s:]+):\s*(.*?)(?:\*[\d.]+)?", re.IGNORECASE)
# LETOR writes "docid = GX008-86-4444840 inc = 1".
_COMMENT = r"^\s*(?:(?i:doc_?id|docno)\s*[=:]\s*)?(?P<docno>\S*)\s*(?P<rest>.*)$"


@dataclass(frozen=True)
class Lines:
    """A block of a file's lines that are neither blank nor comments, trimmed."""

    path: Path
    text: Any
    numbers: NDArray[np.int64]
    comments: list[str]

    def fields(self, pattern: str, form: str) -> dict[str, Any]:
        """The pattern's named groups. A line that does not match is refused, citing `form`."""
        found = pc.extract_regex(self.text, f"^{pattern}$")
        if found.null_count:
            self.refuse(pc.index(found.is_null(), True).as_py(), f"expected {form}")
        return {field.name: found.field(field.name) for field in found.type}

    def refuse(self, row: int, problem: str) -> NoReturn:
        raise EvenrankError(
            f"{self.path}, line {self.numbers[row]}: {problem}, "
            f"but the line reads {self.text[row].as_py()[:80]!r}."
        )


def read_blocks(path: Path) -> Iterator[Lines]:
    done = 0
    with open_text(path) as file:
        while block := file.readlines(BLOCK_CHARACTERS):
            text = pc.utf8_ltrim(pa.array(block, pa.large_string()), "\ufeff")  # as `read_lines`
            text = pc.utf8_trim_whitespace(text)
            comments = pc.starts_with(text, "#")
            rows = np.flatnonzero(pc.and_not(pc.not_equal(text, ""), comments))
            yield Lines(path, text.take(rows), rows + done + 1, text.filter(comments).to_pylist())
            done += len(block)


def read_headerless(path: Path, features: Sequence[str] = ()) -> pd.DataFrame | None:
    """A file in one of these formats, indexed by line; None if its first lines are of another."""
    if path.is_dir() or named_format(path) in ("parquet", "json", "jsonl"):
        return None
    with open_text(path) as text:
        rows = map(str.strip, read_lines(text, path))
        sample = list(islice((row for row in rows if row and row[0] != "#"), 20))

    def mostly(pattern: str) -> bool:
        return sum(bool(re.fullmatch(pattern, row[:1000])) for row in sample) > len(sample) / 2

    if mostly(SVMLIGHT_START):
        return _read_svmlight(path, features)
    # A table with a header can have rows of the same shape as TREC's.
    if not (sample and re.search(r"\s[-+.]?\d", sample[0])):
        return None
    if mostly(QRELS_LINE):
        return _read_trec(path, QRELS_LINE, "`query 0 document grade`")
    return _read_run(path) if mostly(RUN_LINE) else None


def _read_run(path: Path) -> pd.DataFrame:
    """As in trec_eval, ranks come from the scores, and ties go to the later document id."""
    run = _read_trec(path, RUN_LINE, "`query Q0 document rank score name`")
    run["score"] = run["score"].astype("float64")
    ranked = run.sort_values(["score", "docno"], ascending=False)
    return run.assign(rank=ranked.groupby("qid", sort=False).cumcount())


def run_columns(frame: pd.DataFrame, path: Path) -> pd.DataFrame:
    """The six columns of a run, with ranks from 1."""
    for name in ("qid", "docno", "score"):
        if name not in frame or frame[name].hasnans:
            raise EvenrankError(f"Cannot write {path}: a TREC run needs a {name} in every row.")
    ids = frame[["qid", "docno"]].astype("str").reset_index(drop=True)
    for name in ("qid", "docno"):
        spaced = ids[name][ids[name].str.contains(r'[\s"]')]
        if len(spaced):
            raise EvenrankError(
                f"Cannot write {path}: a TREC run cannot hold the {name} {spaced.iloc[0]!r}. "
                "Use ids without spaces or quotes, or write a .csv file."
            )
    scores = pd.Series(frame["score"].to_numpy(np.float64))
    ranks = scores.groupby(ids["qid"]).rank(method="first", ascending=False).astype(np.int64)
    run = ids.assign(iteration="Q0", rank=ranks, score=scores, name="evenrank")
    return run[["qid", "iteration", "docno", "rank", "score", "name"]]


def _read_trec(path: Path, pattern: str, form: str) -> pd.DataFrame:
    blocks = [
        pa.table(lines.fields(pattern, form)).to_pandas().set_axis(lines.numbers)
        for lines in read_blocks(path)
    ]
    frame: pd.DataFrame = pd.concat(blocks)
    return frame


def _read_svmlight(path: Path, features: Sequence[str]) -> pd.DataFrame:
    """Feature 3 becomes the column `f3`. An absent value is 0, in all of `features` too."""
    heads, blocks = [], []
    keywords: dict[str, str] = {}
    for lines in read_blocks(path):
        keywords |= {m[1]: m[2] for m in map(_KEYWORDS.fullmatch, lines.comments) if m}
        if len(lines.numbers):
            head, block = _svmlight_block(lines)
            heads.append(head)
            blocks.append(block)
    frame = pd.concat(heads)
    frame["qid"] = _query_ids(frame["qid"], path)
    row_numbers = pd.Series(np.arange(1, len(frame) + 1), index=frame.index).astype("str")
    frame["docno"] = frame["docno"].where(frame["docno"] != "", row_numbers)
    rest = frame.pop("rest")
    if keywords:
        frame["query"] = frame["qid"].map(keywords)
    elif _is_query_text(rest, frame["qid"]):
        frame["query"] = rest

    used = {int(number) for block in blocks for number in block.columns}
    if used:
        used |= {int(name[1:]) for name in features if re.fullmatch(r"f\d+", name)}
    _check_width(len(used), path)
    values = pd.concat([block.reindex(columns=sorted(used), fill_value=0.0) for block in blocks])
    return pd.concat([frame, values.add_prefix("f")], axis=1)


def _svmlight_block(lines: Lines) -> tuple[pd.DataFrame, pd.DataFrame]:
    """One block's ids and labels, and its features by number."""
    nothing, mark = (pa.scalar(text, pa.large_string()) for text in ("", "#"))
    commented = pc.binary_join_element_wise(lines.text, nothing, mark)  # each ends in "#"
    halves = pc.split_pattern(commented, "#", max_splits=1)
    data = pc.utf8_rtrim_whitespace(pc.list_element(halves, 0))
    well_formed = pc.match_substring_regex(data, rf"^{_HEAD}(?:\s+{_PAIR})*$")
    if well_formed.false_count:
        lines.refuse(pc.index(well_formed, False).as_py(), f"expected {_FORM}")
    head = pc.extract_regex(pc.utf8_slice_codeunits(data, 0, 200), f"^{_HEAD}")
    comment = pc.extract_regex(pc.utf8_slice_codeunits(pc.list_element(halves, 1), 0, -1), _COMMENT)
    ids = {"qid": head.field("qid"), "docno": comment.field("docno"), "label": head.field("label")}
    frame = pa.table({**ids, "rest": comment.field("rest")}).to_pandas().set_axis(lines.numbers)

    words = pc.ascii_split_whitespace(data)
    rows = pc.list_parent_indices(words).to_numpy()
    first_pair = words.offsets.to_numpy()[:-1] + 1 + (frame["qid"] != "").to_numpy()
    is_pair = np.arange(len(rows)) >= first_pair[rows]
    pairs = pc.split_pattern(words.flatten().filter(is_pair), ":")
    columns, numbers = pd.factorize(pc.list_element(pairs, 0).cast(pa.int64()).to_numpy())
    _check_width(len(numbers), lines.path)
    values = np.zeros((len(frame), len(numbers)))
    places = rows[is_pair] * len(numbers) + columns
    counts = np.bincount(places, minlength=1)
    if counts.max() > 1:
        lines.refuse(int(counts.argmax()) // len(numbers), "each feature may be given once")
    values.ravel()[places] = pc.list_element(pairs, 1).cast(pa.float64()).to_numpy()
    return frame, pd.DataFrame(values, index=lines.numbers, columns=numbers, copy=False)


def _check_width(count: int, path: Path) -> None:
    if count > MAX_FEATURES:
        raise EvenrankError(f"{path} has over {MAX_FEATURES:,} features. Keep fewer of them.")


def _is_query_text(rest: "pd.Series[str]", qids: "pd.Series[str]") -> bool:
    """What follows the document's id is its title in some files, and the query in others."""
    queries = qids.nunique()
    constant = rest.groupby(qids).nunique().sum() == queries < len(rest)
    return bool(constant and (rest != "").all() and not rest.str.contains(" = ").any())


def _query_ids(given: "pd.Series[str]", path: Path) -> Any:
    missing = given == ""
    if not missing.any():
        return given
    if not missing.all():
        raise EvenrankError(f"{path}, line {missing.idxmax()}: no `qid:`, unlike other lines.")
    side = Path(f"{path.with_suffix('') if is_gzipped(path) else path}.query")
    if not side.is_file():
        raise EvenrankError(
            f"{path} has no `qid:` in its lines, and no {side.name} lies beside it. "
            "Add that file, with each query's number of rows on a line."
        )
    sizes = [
        int(size)
        for lines in read_blocks(side)
        for size in lines.fields(r"(?P<size>\d{1,12})", "a number of rows")["size"].to_pylist()
    ]
    if sum(sizes) != len(given):
        raise EvenrankError(
            f"{side} counts {sum(sizes):,} rows, but {path} has {len(given):,}. "
            "Check that the two files belong together."
        )
    return np.repeat(np.arange(1, len(sizes) + 1), sizes)
