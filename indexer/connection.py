"""Connect to a cluster with the credentials in the environment."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from opensearchpy import JSONSerializer, OpenSearch, exceptions

from indexer.credentials import AwsSigner, authorization
from indexer.errors import EvenrankError


def connect(
    url: str | Sequence[str],
    *,
    ca_file: str | Path | None = None,
    aws_region: str | None = None,
    aws_service: str = "es",
) -> OpenSearch:
    """Make a client that verifies certificates. It sends nothing until it is used.

    Args:
        url: A node's address, or several.
        ca_file: Certificates to trust, in PEM format. The default is EVENRANK_CA_FILE.
        aws_region: If given, requests are signed for AWS. Otherwise they carry EVENRANK_USER
            and EVENRANK_PASSWORD, or EVENRANK_API_KEY.
        aws_service: "es" for a managed domain, or "aoss" for a serverless collection.
    """
    ca_file = ca_file or os.environ.get("EVENRANK_CA_FILE")
    return OpenSearch(
        [url] if isinstance(url, str) else list(url),
        http_auth=AwsSigner(aws_region, aws_service) if aws_region else None,
        headers={} if aws_region else authorization(),
        ca_certs=str(ca_file) if ca_file else None,
        serializers={"application/vnd.elasticsearch+json": JSONSerializer()},
        pool_maxsize=8,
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
        if isinstance(error.info, EvenrankError):  # from signing
            raise error.info from None
        hosts = ", ".join(str(node.host) for node in client.transport.connection_pool.connections)
        raise EvenrankError(
            f"Cannot {doing}: no answer from {hosts}. "
            "Check the URL, or start a local engine with `evenrank cluster up`."
        ) from error
    except (exceptions.AuthenticationException, exceptions.AuthorizationException) as error:
        advice = "Set EVENRANK_USER and EVENRANK_PASSWORD, or EVENRANK_API_KEY."
        if client.transport.kwargs.get("http_auth"):
            advice = "Check `aws` in the settings, and what the AWS identity is allowed."
        raise EvenrankError(
            f"Cannot {doing}: the cluster refused access ({error.status_code}). {advice}"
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
