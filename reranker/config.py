"""The settings file, read into checked objects."""

import os
import re
import tomllib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar, get_type_hints
from urllib.parse import urlsplit

import msgspec
from msgspec import Meta, Struct

from indexer.errors import EvenrankError, did_you_mean
from reranker.core.policy import PolicyDescription, read_attention
from reranker.core.ranges import Derived
from reranker.features import ENGINE_SCORE, Definition, parse_feature

if TYPE_CHECKING:
    from opensearchpy import OpenSearch

DEFAULT_FILE = Path("evenrank.toml")
DEFAULT_URL = "http://127.0.0.1:9200"
MAX_WINDOW = 10_000
COLUMNS = ("qid", "query", "docno", "group", "label", "score", "rank", ENGINE_SCORE)
DEFAULT_POLICY = "default"  # the index's own settings
NO_POLICY = "none"  # the engine's own answer
POLICY_KEYS = (
    *PolicyDescription.__struct_fields__,
    *("group", "window", "model", "relevance", "fair_sorts", "shadow"),
)

Count = Annotated[int, Meta(ge=1)]
Port = Annotated[int, Meta(ge=0, le=65535)]
Seconds = Annotated[float, Meta(gt=0)]


class AwsSettings(Struct, kw_only=True, forbid_unknown_fields=True):
    region: str
    service: Literal["es", "aoss"] = "es"


class ClusterSettings(Struct, kw_only=True):
    url: str | Annotated[list[str], Meta(min_length=1)] = DEFAULT_URL
    ca_file: Path | None = None
    timeout: Seconds = 300.0
    aws: AwsSettings | None = None

    def __post_init__(self) -> None:
        for url in self.urls:
            parts = urlsplit(url)
            if parts.username is not None:
                raise EvenrankError(
                    "`url` holds a user name. Remove it, and set EVENRANK_USER and "
                    "EVENRANK_PASSWORD in the environment."
                )
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
                raise EvenrankError(f"`url` must look like {DEFAULT_URL}, not {url!r}.")

    @property
    def urls(self) -> list[str]:
        return [url.rstrip("/") for url in _listed(self.url)]

    @property
    def trusted_certificates(self) -> str | Path | None:
        return self.ca_file or os.environ.get("EVENRANK_CA_FILE")

    def connect(self) -> "OpenSearch":
        from indexer.connection import connect

        if self.aws is None:
            return connect(self.urls, ca_file=self.ca_file)
        region, service = self.aws.region, self.aws.service
        return connect(self.urls, ca_file=self.ca_file, aws_region=region, aws_service=service)


class ServerSettings(Struct, kw_only=True):
    host: str = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65534)] = 9280
    admin_host: str = "127.0.0.1"
    admin_port: Port | None = None
    workers: Annotated[int, Meta(ge=1, le=256)] = 1
    cert_file: Path | None = None
    key_file: Path | None = None
    deadline: Seconds = 2.0
    on_error: Literal["degrade", "fail"] = "degrade"
    max_search_mb: Count = 16
    max_concurrent: Count = 1024
    slice_seconds: Count = 600
    keyed_slice_seconds: Count = 86_400

    def __post_init__(self) -> None:
        if self.key_file and not self.cert_file:
            raise EvenrankError("`key_file` needs `cert_file`.")


class LogSettings(Struct, kw_only=True):
    path: Path | None = None
    index: str | None = None
    max_file_mb: Count = 128
    max_total_mb: Count | None = None
    rerank_endpoint: bool = False

    def __post_init__(self) -> None:
        if self.path and self.index:
            raise EvenrankError("set `path` or `index`, not both.")


class LedgerSettings(Struct, kw_only=True):
    path: Path | None = None
    url: str | None = None
    half_life_days: Annotated[float, Meta(gt=0)] = 7.0

    def __post_init__(self) -> None:
        if self.path and self.url:
            raise EvenrankError("set `path` or `url`, not both.")


class GroupIndex(Struct, forbid_unknown_fields=True):
    index: str


class IndexSettings(PolicyDescription, kw_only=True):
    group: str | Annotated[list[str], Meta(min_length=1)]
    window: Annotated[int, Meta(ge=1, le=MAX_WINDOW)] = 100
    relevance: str | None = None
    model: Path | None = None
    query: Definition | None = None
    features: dict[str, Definition] = msgspec.field(default_factory=dict)
    key: str | None = None
    except_aliases: list[str] = msgspec.field(default_factory=list)
    shadow: bool = False
    explain: bool = False
    fair_sorts: list[str] = msgspec.field(default_factory=list)
    groups_from: str | GroupIndex | None = None
    derived: dict[str, Derived] = msgspec.field(default_factory=dict)
    policies: dict[str, "IndexSettings"] = msgspec.field(default_factory=dict)  # each one whole
    split: dict[str, Annotated[float, Meta(ge=0, le=1)]] = msgspec.field(default_factory=dict)

    def __post_init__(self) -> None:
        PolicyDescription.__post_init__(self)
        if self.query is not None:
            parse_feature("query", self.query)
        for name, definition in self.features.items():
            if name in COLUMNS:
                raise EvenrankError(f"rename the feature {name!r}: tables have such a column.")
            parse_feature(name, definition)
        names = [*self.every_policy, NO_POLICY]
        for name in self.split:
            if name not in names:
                raise EvenrankError(
                    f"`split` names the unknown policy {name!r}.{did_you_mean(name, names)} "
                    f"Policies: {', '.join(names)}."
                )
        if sum(self.split.values()) > 1 + 1e-9:
            raise EvenrankError("the shares in `split` add up to more than 1.")

    @property
    def every_policy(self) -> dict[str, "IndexSettings"]:
        """The index's own policy, and then the named ones."""
        return {DEFAULT_POLICY: self, **self.policies}

    @property
    def groups(self) -> list[str]:
        return _listed(self.group)


class Settings(Struct, kw_only=True):
    cluster: ClusterSettings = msgspec.field(default_factory=ClusterSettings)
    server: ServerSettings = msgspec.field(default_factory=ServerSettings)
    log: LogSettings = msgspec.field(default_factory=LogSettings)
    ledger: LedgerSettings = msgspec.field(default_factory=LedgerSettings)
    indices: dict[str, IndexSettings] = {}

    def index_name(self, name: str | None) -> str:
        """`name`, checked; or the only index when there is no name."""
        if name is None and len(self.indices) == 1:
            return next(iter(self.indices))
        if name not in self.indices:
            problem = "Choose an index with --index."
            if name:
                problem = (
                    f"The settings have no [indices.{name}].{did_you_mean(name, self.indices)}"
                )
            raise EvenrankError(f"{problem} Configured: {', '.join(self.indices) or 'none'}.")
        return name

    def index(self, name: str | None) -> IndexSettings:
        return self.indices[self.index_name(name)]


def load_settings(path: str | Path | None = None) -> Settings:
    """Read `path`, or ./evenrank.toml. Paths in the file are relative to its folder."""
    path = Path(path or DEFAULT_FILE)
    if not path.exists():
        raise EvenrankError(
            f"There is no settings file at {path}. Write one with `evenrank init`, "
            "or name one with --config."
        )
    try:
        return parse_settings(tomllib.loads(path.read_text("utf-8-sig")), path.absolute().parent)
    except (tomllib.TOMLDecodeError, UnicodeError, RecursionError) as error:
        raise EvenrankError(f"{path} is not TOML in UTF-8: {error}.") from error
    except EvenrankError as error:
        raise EvenrankError(f"{path}: {error}") from error


def parse_settings(tables: dict[str, Any], folder: Path | None = None) -> Settings:
    """Check settings that are given as a dictionary, shaped like the file.

    With no `folder` and no [ledger], the books last only while the proxy runs.
    """
    books, folder = folder and folder / "ledger", folder or Path()
    settings = _section(tables, Settings, "", folder)
    for index in settings.indices.values():
        for policy in index.every_policy.values():
            policy.attention = read_attention(policy.attention, folder)
            if isinstance(policy.groups_from, str):
                policy.groups_from = str(folder / Path(policy.groups_from).expanduser())
    if not (settings.ledger.path or settings.ledger.url):
        settings.ledger.path = books
    return settings


Section = TypeVar("Section", bound=Struct)


def _section(table: object, kind: type[Section], title: str, folder: Path) -> Section:
    """Convert one table at a time, so that a mistake is reported under its own heading."""
    where = f"[{title}]" if title else "the top level"
    if not isinstance(table, dict):
        raise EvenrankError(f"{where} must be a table of keys.")
    hints, table = get_type_hints(kind), dict(table)
    for key, value in table.items():
        if key not in hints:
            raise EvenrankError(
                f"{where} has the unknown key {key!r}.{did_you_mean(key, hints)} "
                f"Keys: {', '.join(hints)}."
            )
        if key == "indices" and isinstance(value, dict):
            table[key] = {
                name: _section(index, IndexSettings, f"indices.{name}", folder)
                for name, index in value.items()
            }
        elif key == "policies" and isinstance(value, dict) and value:
            _section(table | {key: {}, "split": {}}, kind, title, folder)  # what they inherit
            table[key] = {name: _named_policy(name, table, title, folder) for name in value}
        elif kind is Settings and key != "indices":
            table[key] = _section(value, hints[key], key, folder)
    try:
        return msgspec.convert(
            table, kind, dec_hook=lambda _, name: folder / Path(name).expanduser()
        )
    except msgspec.ValidationError as error:
        raise EvenrankError(f"in {where}, {str(error).replace('`$.', '`')}") from error


def _named_policy(name: str, index: dict[str, Any], title: str, folder: Path) -> IndexSettings:
    """The index's settings, with this policy's keys in place of its own."""
    title, overrides = f"{title}.policies.{name}", index["policies"][name]
    # The name travels in a header.
    if name in (DEFAULT_POLICY, NO_POLICY) or not re.fullmatch(r"[\w.-]+", name, re.ASCII):
        raise EvenrankError(
            f"[{title}] needs another name: letters, digits, dots, dashes and underscores, "
            f"and neither {DEFAULT_POLICY!r} nor {NO_POLICY!r}."
        )
    if not isinstance(overrides, dict):
        raise EvenrankError(f"[{title}] must be a table of keys.")
    for key in overrides:
        if key not in POLICY_KEYS:
            raise EvenrankError(
                f"[{title}] cannot set {key!r}.{did_you_mean(key, POLICY_KEYS)} "
                f"Keys: {', '.join(POLICY_KEYS)}."
            )
    not_inherited = {"policies", "split"}
    if overrides.keys() & {"model", "relevance"}:  # each stands in place of the other
        not_inherited |= {"model", "relevance"}
    inherited = {key: value for key, value in index.items() if key not in not_inherited}
    return _section(inherited | overrides, IndexSettings, title, folder)


def _listed(value: str | list[str]) -> list[str]:
    return [value] if isinstance(value, str) else value
