"""Build an index out of sight, then move the name to it in one step."""

import logging
import re
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import partial
from typing import Any

from opensearchpy import OpenSearch, exceptions

from indexer.errors import EvenrankError

log = logging.getLogger(__name__)

FORMAT = 1
SEARCHABLE_SECONDS = 300
POLL_SECONDS = 1.0
# How managed services answer a call or a setting that they do not offer.
_REFUSED = (400, 403, 404, 405, 410, 501)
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
    client: OpenSearch, alias: str, settings: list[dict[str, Any]], mappings: dict[str, Any]
) -> Iterator[str]:
    """Yield a new index's name. It takes over `alias` if the block ends well, and else is gone.

    The index gets the first of `settings` that the cluster accepts.
    """
    index = f"{alias}-{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(3)}"
    mappings["_meta"]["evenrank"] |= {"index": index, "alias": alias}
    _mention_leftovers(client, alias)
    try:
        for attempt, chosen in enumerate(settings, 1):
            try:
                client.indices.create(index=index, body={"settings": chosen, "mappings": mappings})
                break
            except exceptions.TransportError as error:
                if error.status_code not in _REFUSED or attempt == len(settings):
                    raise
        yield index
        _swap(client, alias, index)
    except BaseException:
        _discard(client, alias, index)
        raise


@contextmanager
def refresh_paused(client: OpenSearch, index: str, usual_interval: object) -> Iterator[None]:
    """Loading is faster while nothing is made searchable. Not every service allows that."""
    pause = partial(client.indices.put_settings, index=index, body={"refresh_interval": -1})
    paused = _is_allowed(pause)
    yield
    if paused:
        client.indices.put_settings(index=index, body={"refresh_interval": usual_interval})


def make_searchable(client: OpenSearch, index: str, documents: int) -> None:
    """Refresh. Where a service only does that by itself, wait until `documents` can be found."""
    if _is_allowed(partial(client.indices.refresh, index=index, request_timeout=600)):
        return
    log.info("The cluster refreshes by itself. Waiting until the documents can be searched.")
    deadline = time.monotonic() + SEARCHABLE_SECONDS
    while client.count(index=index)["count"] < documents:
        if time.monotonic() > deadline:
            raise EvenrankError(
                f"After {SEARCHABLE_SECONDS} s, searches still find fewer than the {documents:,} "
                f"documents sent to {index}. Check the cluster's health, then run this again."
            )
        time.sleep(POLL_SECONDS)


def _is_allowed(request: Callable[[], object]) -> bool:
    """Send a request that we can do without."""
    try:
        request()
    except exceptions.TransportError as error:
        if error.status_code not in _REFUSED:
            raise
        return False
    return True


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
        others = sorted(description["aliases"].keys() - {alias})
        if others:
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
