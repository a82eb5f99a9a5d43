"""Connect to a cluster with the credentials in the environment."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from opensearchpy import JSONSerializer, OpenSearch, exceptions

from indexer.errors import EvenrankError


def connect(
    url: str | Sequence[str], *, ca_file: str | Path | None = None, connections: int = 8
) -> OpenSearch:
    """A client that verifies certificates. It sends nothing until it is used."""
    user, api_key = os.environ.get("EVENRANK_USER"), os.environ.get("EVENRANK_API_KEY")
    ca_file = ca_file or os.environ.get("EVENRANK_CA_FILE")
    return OpenSearch(
        [url] if isinstance(url, str) else list(url),
        http_auth=(user, os.environ.get("EVENRANK_PASSWORD", "")) if user else None,
        headers={"authorization": f"ApiKey {api_key}"} if api_key else None,
        ca_certs=str(ca_file) if ca_file else None,
        serializers={"application/vnd.elasticsearch+json": JSONSerializer()},
        pool_maxsize=connections,
        timeout=60,
    )


@contextmanager
def explained(client: OpenSearch, doing: str) -> Iterator[None]:
    """Turn the client's exceptions into messages, such as "Cannot <doing>: ..."."""
    try:
        yield
    except exceptions.SSLError as error:
        raise EvenrankError(
            f"Cannot {doing}: TLS failed ({error.error}). "
            "If the cluster has its own certificate authority, set EVENRANK_CA_FILE."
        ) from error
    except exceptions.ConnectionError as error:
        hosts = ", ".join(str(node.host) for node in client.transport.connection_pool.connections)
        raise EvenrankError(
            f"Cannot {doing}: no answer from {hosts}. "
            "Check the URL, or start a local engine with `evenrank cluster up`."
        ) from error
    except (exceptions.AuthenticationException, exceptions.AuthorizationException) as error:
        raise EvenrankError(
            f"Cannot {doing}: the cluster refused access ({error.status_code}). "
            "Set EVENRANK_USER and EVENRANK_PASSWORD, or EVENRANK_API_KEY."
        ) from error
    except exceptions.TransportError as error:
        problem = error.info.get("error") if isinstance(error.info, dict) else None
        reason = describe(problem) if isinstance(problem, dict) else str(error.error)[:300]
        raise EvenrankError(
            f"Cannot {doing}: the cluster answered {error.status_code} ({reason})."
        ) from error
    except exceptions.SerializationError as error:
        raise EvenrankError(
            f"Cannot {doing}: the answer is not JSON. Check that the URL is a search engine's."
        ) from error


def describe(problem: dict[str, Any]) -> str:
    """An engine's error object as one line, with its causes."""
    reason = str(problem.get("reason") or problem.get("type"))[:300]
    cause = problem.get("caused_by") or next(iter(problem.get("root_cause") or ()), None)
    detail = describe(cause) if cause else reason
    return reason if detail in reason else f"{reason}: {detail}"
