"""evenrank's own credentials for a cluster, from the environment.

The proxy imports this, so it must not import the engine's client.
"""

import os
from base64 import b64encode
from hashlib import sha256
from urllib.parse import parse_qsl, urlsplit

from indexer.errors import EvenrankError


def authorization() -> dict[str, str]:
    """The header for EVENRANK_USER and EVENRANK_PASSWORD, else for EVENRANK_API_KEY, else none."""
    if user := os.environ.get("EVENRANK_USER"):
        pair = f"{user}:{os.environ.get('EVENRANK_PASSWORD', '')}"
        encoded = b64encode(pair.encode(errors="surrogateescape")).decode()
        return {"authorization": f"Basic {encoded}"}
    api_key = os.environ.get("EVENRANK_API_KEY", "").strip()
    if not (api_key.isascii() and api_key.isprintable()):
        raise EvenrankError("EVENRANK_API_KEY is not an encoded API key. Copy it again.")
    return {"authorization": f"ApiKey {api_key}"} if api_key else {}


class AwsSigner:
    """Signs requests with AWS Signature Version 4, as whoever botocore finds credentials for.

    `service` is "es" for a managed domain, or "aoss" for a serverless collection. Finding and
    renewing credentials can wait on the network.
    """

    def __init__(self, region: str, service: str = "es") -> None:
        try:
            from botocore.exceptions import BotoCoreError
            from botocore.session import get_session
        except ModuleNotFoundError as error:
            raise EvenrankError(
                "Signing for AWS needs botocore. In a clone, run: pip install '.[aws]'"
            ) from error
        self._region, self._service = region, service
        try:
            self._credentials = get_session().get_credentials()
        except BotoCoreError as error:
            raise EvenrankError(f"Cannot get AWS credentials: {error}") from error
        if self._credentials is None:
            raise EvenrankError(
                "The settings ask to sign for AWS, but there are no AWS credentials. Set "
                "AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or attach a role."
            )

    def __call__(self, method: str, url: str, body: bytes | None) -> dict[str, str]:
        """The headers to add to a request. Give its whole URL and body exactly as they are sent."""
        from botocore.auth import SigV4Auth
        from botocore.awsrequest import AWSRequest
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            credentials = self._credentials.get_frozen_credentials()
        except (BotoCoreError, ClientError, RuntimeError) as error:
            raise EvenrankError(f"Cannot renew the AWS credentials: {error}") from error
        parts = urlsplit(url)
        request = AWSRequest(
            method,
            parts._replace(query="").geturl(),
            # Serverless collections refuse a request without this header.
            headers={"X-Amz-Content-SHA256": sha256(body or b"").hexdigest()},
            # Given as pairs, they are signed in AWS's spelling, whichever the URL has.
            params=parse_qsl(parts.query, keep_blank_values=True),
        )
        SigV4Auth(credentials, self._service, self._region).add_auth(request)
        return {name.lower(): value for name, value in request.headers.items()}
