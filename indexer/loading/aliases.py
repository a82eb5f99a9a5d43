"""Build an index out of sight, then move the name to it in one step."""

import logging
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any

from opensearchpy import OpenSearch, exceptions

from indexer.errors import EvenrankError

log = logging.getLogger(__name__)

FORMAT = 1
_NAME = re.compile(r'(?![-_+.])[^\sA-Z\\/*?"<>|,#:]{1,200}')


def look_up(client: OpenSearch, name: str) -> dict[str, Any]:
    """The indices that answer to `name`, each with its aliases, mappings and settings."""
    if not _NAME.fullmatch(name):
        raise EvenrankError(
            f"{name!r} cannot name an index. Use lower-case letters, digits, '-' and '_', "
            "starting with a letter or digit."
        )
    try:
        return dict(client.indices.get(index=name))
    except exceptions.NotFoundError:
        return {}


def own_meta(index: str, description: dict[str, Any]) -> dict[str, Any] | None:
    """What the indexer noted in an index that it created. A copy under another name has none."""
    meta = description["mappings"].get("_meta", {}).get("evenrank")
    if not isinstance(meta, dict) or meta.get("index") != index:
        return None
    if meta.get("format") != FORMAT:
        raise EvenrankError(f"{index} was built by a newer evenrank. Upgrade this one.")
    return meta


def check_replaceable(name: str, current: dict[str, Any]) -> None:
    for index, description in current.items():
        if not _is_ours(name, index, description):
            what = "an index" if index == name else f"an alias of {index}"
            raise EvenrankError(
                f"{name!r} is {what}, which `evenrank index` did not build under that name and "
                "will not replace. Choose another --index, or add to it with --append."
            )


@contextmanager
def replacement(
    client: OpenSearch, alias: str, settings: dict[str, Any], mappings: dict[str, Any]
) -> Iterator[str]:
    """Yield a new index's name. It takes over `alias` if the block ends well, and else is gone."""
    index = f"{alias}-{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(3)}"
    mappings["_meta"]["evenrank"] |= {"index": index, "alias": alias}
    _mention_leftovers(client, alias)
    try:
        loading = settings | {"refresh_interval": -1}
        client.indices.create(index=index, body={"settings": loading, "mappings": mappings})
        yield index
        serving = {"refresh_interval": settings.get("refresh_interval")}
        client.indices.refresh(index=index, request_timeout=600)
        client.indices.put_settings(index=index, body=serving)
        _swap(client, alias, index)
    except BaseException:
        _discard(client, alias, index)
        raise


def _is_ours(alias: str, index: str, description: dict[str, Any]) -> bool:
    return (own_meta(index, description) or {}).get("alias") == alias


def _swap(client: OpenSearch, alias: str, index: str) -> None:
    current = look_up(client, alias)  # again, since loading may have taken hours
    check_replaceable(alias, current)
    # Only one index can be the write index, so of two runs that race, one fails.
    add: dict[str, Any] = {"index": index, "alias": alias, "is_write_index": True}
    actions: list[dict[str, Any]] = [{"add": add}]
    for old, description in current.items():
        add |= description["aliases"][alias]  # a filter that someone put on the alias stays
        if others := sorted(description["aliases"].keys() - {alias}):
            log.warning("Keeping %s, which is also known as %s.", old, ", ".join(others))
            actions.append({"remove": {"index": old, "alias": alias, "must_exist": True}})
        else:
            actions.append({"remove_index": {"index": old}})
    client.indices.update_aliases(body={"actions": actions})


def _discard(client: OpenSearch, alias: str, index: str) -> None:
    try:
        # The swap may have happened even though its answer never came.
        if index not in look_up(client, alias):
            client.indices.delete(index=index, ignore_unavailable=True)
    except exceptions.TransportError:
        log.warning("Could not remove the unfinished index %s. It is safe to delete.", index)


def _mention_leftovers(client: OpenSearch, alias: str) -> None:
    for index, description in client.indices.get(index=f"{alias}-2*").items():
        if _is_ours(alias, index, description) and not description["aliases"]:
            log.warning("%s is from a run that was killed or is still going. It stays.", index)
