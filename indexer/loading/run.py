"""Index documents: into a new index that replaces the old one, or on top of what is there."""

import logging
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from opensearchpy import OpenSearch
from tqdm import tqdm

from indexer.basics.fields import name_key
from indexer.basics.files import check_readable
from indexer.basics.groups import holds_id
from indexer.connection import explained
from indexer.errors import EvenrankError
from indexer.formats.json_files import to_json
from indexer.loading import aliases, bulk
from indexer.loading import mapping as mapper
from indexer.loading.corpus import InputFiles
from indexer.loading.mapping import Json
from indexer.loading.report import DocumentCounts, IndexReport

log = logging.getLogger(__name__)


def index_files(
    client: OpenSearch,
    paths: str | Path | Iterable[str | Path],
    *,
    index: str,
    group: str | Sequence[str] = (),
    id_field: str | None = None,
    mapping: Mapping[str, Any] | None = None,
    analyzer: str | None = None,
    append: bool = False,
) -> IndexReport:
    """Load files into an index. Rows that cannot go in are skipped, and listed in the report.

    Args:
        client: From `indexer.connection.connect`, or any opensearch-py client.
        paths: CSV, TSV, JSON, JSON Lines, `_bulk` or Parquet files.
        index: The name that searches will use.
        group: The group field, or several, or none. A field may be a dotted path.
        id_field: The default is `_id`, else `id`, `docno`, `doc_id` or `document_id`.
        mapping: A create-index body, or its mappings. Fields that it leaves out are inferred.
        analyzer: For text fields. The default is "english".
        append: Add or replace documents by id, in place of replacing the whole index.

    Returns:
        The counts of documents by group, and the rejected rows.
    """
    files = [paths] if isinstance(paths, str | Path) else list(paths)
    indexing = _Indexing(client, index, group, id_field, mapping, analyzer, append)
    return indexing.load([(Path(path), str(path)) for path in files])


def index_documents(
    client: OpenSearch,
    documents: Iterable[Mapping[str, Any]],
    *,
    index: str,
    group: str | Sequence[str] = (),
    id_field: str | None = None,
    mapping: Mapping[str, Any] | None = None,
    analyzer: str | None = None,
    append: bool = False,
) -> IndexReport:
    """`index_files` for dictionaries, with the same options and result.

    They pass through a temporary file, so a rejection's line is the document's number.
    """
    indexing = _Indexing(client, index, group, id_field, mapping, analyzer, append)
    with tempfile.NamedTemporaryFile(suffix=".jsonl") as spool:
        for number, document in enumerate(documents, 1):
            try:
                spool.write(to_json(dict(document)) + b"\n")
            except (TypeError, ValueError) as error:
                raise EvenrankError(
                    f"Document {number} is not a dictionary of JSON values: {error}."
                ) from error
        spool.flush()
        return indexing.load([(Path(spool.name), "documents")])


@dataclass
class _Indexing:
    """One call of `index_files`, which describes the fields."""

    client: OpenSearch
    index: str
    group: str | Sequence[str]
    id_field: str | None
    definition: Mapping[str, Any] | None
    analyzer: str | None
    append: bool

    def __post_init__(self) -> None:
        named = [self.group] if isinstance(self.group, str) else self.group
        self.groups = list(dict.fromkeys(named))
        self.report = IndexReport(self.index, {group: DocumentCounts() for group in self.groups})

    def load(self, sources: list[tuple[Path, str]]) -> IndexReport:
        for path, _ in sources:
            check_readable(path)
        with explained(self.client, f"index into {self.index!r}"):
            current = aliases.look_up(self.client, self.index)
            if self.append and current:
                self._add(sources, current)
            else:
                aliases.check_replaceable(self.index, current)
                self._build(sources, replacing=bool(current))
        return self.report

    def _build(self, sources: list[tuple[Path, str]], *, replacing: bool) -> None:
        settings, given = mapper.split_definition(self.definition)
        if self.analyzer and not any(f".analyzer.{self.analyzer}." in name for name in settings):
            # The engine would accept an unknown name for fields that hold no text yet.
            self.client.indices.analyze(body={"analyzer": self.analyzer, "text": "check"})
        corpus = self._survey(sources, given, self.id_field, self.groups)
        has_default = any(name.startswith("analysis.analyzer.default.") for name in settings)
        analyzer = self.analyzer or (None if has_default else mapper.DEFAULT_ANALYZER)
        mappings = mapper.for_later_fields(analyzer) | self._mappings(given, corpus, analyzer)
        meta = {"format": aliases.FORMAT, "groups": self.groups, "analyzer": analyzer}
        meta["key"] = _key(corpus, mappings)
        mappings["_meta"] = mappings.get("_meta", {}) | {"evenrank": meta}
        choices = mapper.settings_to_try(settings)
        with aliases.replacement(self.client, self.index, choices, mappings) as fresh:
            with aliases.refresh_paused(self.client, fresh, settings.get("refresh_interval")):
                self._send(corpus, fresh, mappings)
            indexed, rejected = self.report.indexed, self.report.rejected
            if not indexed or (replacing and rejected > indexed):
                raise EvenrankError(
                    f"{rejected:,} of {rejected + indexed:,} rows were rejected, so {self.index!r} "
                    f"is left as it was. The first: {self.report.rejections[0]}"
                )
            aliases.make_searchable(self.client, fresh, indexed)

    def _add(self, sources: list[tuple[Path, str]], current: Json) -> None:
        if self.definition or self.analyzer:
            raise EvenrankError(
                f"{self.index!r} exists and keeps its mapping and analyser. "
                "To change them, index all the documents again without --append."
            )
        if len(current) > 1:
            raise EvenrankError(
                f"{self.index!r} stands for {len(current)} indices: {', '.join(current)}. "
                "Name the one to append to."
            )
        [(index, description)] = current.items()
        given, meta = description["mappings"], aliases.own_meta(index, description)
        key = meta["key"] if meta else None
        if key and self.id_field not in (None, key):
            raise EvenrankError(
                f"{self.index!r} takes its ids from {key!r}, so ids from {self.id_field!r} would "
                "not find the documents to update. Leave out --id."
            )
        new_groups = [group for group in self.groups if group not in mapper.mapped_fields(given)]
        for group, old in product(new_groups, meta["groups"] if meta else ()):
            if group != old and name_key(group) == name_key(old):
                raise EvenrankError(
                    f"{self.index!r} keeps its groups in {old!r}, and {group!r} would be another "
                    f"field. Give --group {old!r}."
                )
        corpus = self._survey(sources, given, self.id_field or key, new_groups)
        mappings = self._mappings(given, corpus, meta["analyzer"] if meta else None)
        if meta:
            mappings["_meta"]["evenrank"] |= {
                "groups": list(dict.fromkeys([*meta["groups"], *self.groups])),
                "key": key and _key(corpus, mappings),
            }
        if mappings != given:
            self.client.indices.put_mapping(index=index, body=mappings)
        self._send(corpus, self.index, mappings)
        aliases.make_searchable(self.client, index, self.report.indexed)

    def _survey(
        self, sources: list[tuple[Path, str]], given: Json, id_field: str | None, new: list[str]
    ) -> InputFiles:
        corpus = InputFiles(sources, self.groups, id_field, mapper.closed_paths(given))
        if not corpus.size:
            raise EvenrankError("The files hold no documents.")
        for group in new:
            corpus.require(group, "group")
        if corpus.id_field:
            corpus.require(corpus.id_field, "id")
        elif not corpus.has_given_ids:
            log.warning("No id field was found, so ids are made up. Name one with --id.")
        return corpus

    def _mappings(self, given: Json, corpus: InputFiles, analyzer: str | None) -> Json:
        for group, names in corpus.group_samples.items():
            ids = sorted(filter(holds_id, names))
            if ids and "normalizer" in mapper.mapped_fields(given).get(group, {}):
                log.warning(
                    "%r holds ids such as %r, and its normalizer may merge some. "
                    "Build the index again without it.",
                    group,
                    ids[0],
                )
        return mapper.complete(
            given, corpus.fields, groups=self.groups, id_field=corpus.id_field, analyzer=analyzer
        )

    def _send(self, corpus: InputFiles, index: str, mappings: Json) -> None:
        items = corpus.items(mapper.mapped_fields(mappings), self.report.reject)
        with (
            tqdm(desc="Indexing", total=corpus.size, unit=" documents", disable=None) as progress,
            closing(bulk.send(self.client, index, items)) as batches,
        ):
            for batch in batches:
                for item in batch:
                    if item.error:
                        self.report.reject(item.source, item.line, item.error)
                self.report.accept([item.groups for item in batch if not item.error])
                progress.update(len(batch))


def _key(corpus: InputFiles, mappings: Json) -> str | None:
    """The field whose doc values equal `_id`, with which the proxy avoids loading documents."""
    definition = mapper.mapped_fields(mappings).get(corpus.id_field or "")
    return (
        corpus.id_field if corpus.ids_are_verbatim and definition == {"type": "keyword"} else None
    )
