"""Elastic's own minimal server: the core, the HTTP transport and security, and no other module."""

import hashlib
import json
import secrets
import shutil
from base64 import b64encode
from contextlib import closing, suppress
from http.client import HTTPConnection

from reranker.launcher import native
from reranker.launcher.node import HEAP, HOST, SETTINGS
from tests.engines.servers.maven import unpacked, with_java
from tests.engines.servers.process import Server

ARTIFACT = "org.elasticsearch.distribution.integ-test-zip:elasticsearch"


class Elasticsearch(Server):
    """If `secured`, every caller needs a password: an anonymous role would be everybody's."""

    def __init__(self, version, secured=False):
        super().__init__()
        self.version = version
        self.admin = ("admin", secrets.token_urlsafe()) if secured else None

    def prepare(self):
        [original] = unpacked(f"{ARTIFACT}:{self.version}").iterdir()
        home = shutil.copytree(original, self.folder / "home")
        for name in ("logs", "plugins", "tmp"):
            (home / name).mkdir(exist_ok=True)
        settings = SETTINGS | {
            "network.host": HOST,
            "http.port": self.port,
            "transport.port": 0,
            "xpack.security.enabled": bool(self.admin),
            "xpack.license.self_generated.type": "trial",  # for document and field rules
            "resource.reload.interval.high": "100ms",  # for the users that tests add
        }
        (home / "config/elasticsearch.yml").write_text(json.dumps(settings))
        (home / "config/jvm.options").write_text("\n".join([*HEAP, *native.QUICK_START]))
        if self.admin:
            everything = [{"names": ["*"], "privileges": ["all"]}]
            add_user(home / "config", *self.admin, {"cluster": ["all"], "indices": everything})
        self.environment |= {
            "ES_JAVA_HOME": str(with_java() / "lib/jvm"),
            "ES_TMPDIR": str(home / "tmp"),
            "CLI_JAVA_OPTS": "-XX:TieredStopAtLevel=1",
        }
        return [home / "bin/elasticsearch"]

    def is_ready(self):
        # The licence is installed last, once the cluster has formed.
        headers = signed_in(*self.admin) if self.admin else {}
        with suppress(OSError), closing(HTTPConnection(HOST, self.port, timeout=5)) as connection:
            connection.request("GET", "/_license", headers=headers)
            return b'"trial"' in connection.getresponse().read()
        return False


def add_user(config, name, password, role):
    """In files, since the minimal server cannot create the index that the security API needs."""
    salt = secrets.token_bytes(32)
    digest = hashlib.pbkdf2_hmac("sha512", password.encode(), salt, 1000, 32)
    for file, line in {
        "roles.yml": f"{name}: {json.dumps(role)}",
        "users_roles": f"{name}:{name}",
        "users": f"{name}:{{PBKDF2}}1000${b64encode(salt).decode()}${b64encode(digest).decode()}",
    }.items():
        with (config / file).open("a") as opened:
            opened.write(f"\n{line}\n")


def signed_in(name, password):
    return {"Authorization": f"Basic {b64encode(f'{name}:{password}'.encode()).decode()}"}
