"""What a cluster receives as evenrank's identity. The AWS keys here are made up."""

import hashlib
import hmac
import sys
from base64 import b64decode
from urllib.parse import parse_qsl, quote, urlsplit

import pytest

from indexer.connection import connect, explained
from indexer.errors import EvenrankError
from tests.proxy.support import shim_for

SECRET = "made-up-secret"


@pytest.fixture
def stand_in(monkeypatch, tmp_path):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path / "absent"))
    for name in (
        "AWS_PROFILE",
        "AWS_WEB_IDENTITY_TOKEN_FILE",
        "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
        "AWS_CONTAINER_CREDENTIALS_FULL_URI",
    ):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "MADEUPKEY")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    monkeypatch.setenv("AWS_SESSION_TOKEN", "made-up-token")
    with shim_for(None) as shim:
        shim.before = lambda request: (200, b"{}")
        yield shim


def signature_of(request, scope, signed):
    """Signature Version 4, worked out from AWS's description and the request as it arrived."""
    url = urlsplit(request.path)
    pairs = sorted(parse_qsl(url.query, keep_blank_values=True))
    canonical = [
        request.method,
        quote(url.path),
        "&".join(f"{quote(name, safe='')}={quote(value, safe='')}" for name, value in pairs),
        "".join(f"{name}:{request.headers[name]}\n" for name in signed.split(";")),
        signed,
        hashlib.sha256(request.body).hexdigest(),
    ]
    digest = hashlib.sha256("\n".join(canonical).encode()).hexdigest()
    text = "\n".join(["AWS4-HMAC-SHA256", request.headers["x-amz-date"], scope, digest])
    key = f"AWS4{SECRET}".encode()
    for part in [*scope.split("/"), text]:
        key = hmac.digest(key, part.encode(), "sha256")
    return key.hex()


@pytest.mark.parametrize("service", ["es", "aoss"])
def test_aws_signatures_cover_the_host_the_address_and_the_body(stand_in, service, monkeypatch):
    monkeypatch.setenv("EVENRANK_USER", "not-used")
    client = connect(stand_in.url, aws_region="eu-west-1", aws_service=service)
    client.search(index="a*,b", body={"query": {"match": {"t": "é"}}}, q="x y+z", routing="a/b")
    client.get(index="jobs", id="a b/é")
    for request in stand_in.seen:
        parts = request.headers["authorization"].removeprefix("AWS4-HMAC-SHA256 ").split(", ")
        credential, signed, signature = (part.partition("=")[2] for part in parts)
        key, _, scope = credential.partition("/")
        assert key == "MADEUPKEY" and scope.endswith(f"/eu-west-1/{service}/aws4_request")
        assert {"host", "x-amz-content-sha256", "x-amz-security-token"} <= set(signed.split(";"))
        assert signature == signature_of(request, scope, signed)


def test_a_refused_signature_points_to_the_aws_settings(stand_in):
    stand_in.before = lambda request: (403, b"{}")
    client = connect(stand_in.url, aws_region="eu-west-1")
    with pytest.raises(EvenrankError, match="`aws` in the settings"), explained(client, "search"):
        client.search()


def test_missing_aws_credentials_or_library_are_explained(stand_in, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    with pytest.raises(EvenrankError, match="no AWS credentials"):
        connect(stand_in.url, aws_region="eu-west-1")
    monkeypatch.setitem(sys.modules, "botocore.session", None)
    with pytest.raises(EvenrankError, match=r"pip install '\.\[aws\]'"):
        connect(stand_in.url, aws_region="eu-west-1")


def test_passwords_are_sent_as_utf8(stand_in, monkeypatch):
    monkeypatch.setenv("EVENRANK_USER", "zoë")
    monkeypatch.setenv("EVENRANK_PASSWORD", "a€b")
    connect(stand_in.url).search()
    kind, _, encoded = stand_in.seen[0].headers["authorization"].partition(" ")
    assert (kind, b64decode(encoded).decode()) == ("Basic", "zoë:a€b")
