"""Elastic's own minimal server: the core, the HTTP transport and security, and no other module."""

import json
import shutil

from reranker.launcher import native
from reranker.launcher.node import HEAP, HOST, SETTINGS, is_ready
from tests.engines.servers.maven import unpacked, with_java
from tests.engines.servers.process import Server

ARTIFACT = "org.elasticsearch.distribution.integ-test-zip:elasticsearch"


class Elasticsearch(Server):
    """Callers with a password are checked, and others are admins."""

    def __init__(self, version, quick=True):
        super().__init__()
        self.version, self.quick = version, quick

    def prepare(self):
        [original] = unpacked(f"{ARTIFACT}:{self.version}").iterdir()
        home = shutil.copytree(original, self.folder / "home")
        for name in ("logs", "plugins", "tmp"):
            (home / name).mkdir(exist_ok=True)
        settings = SETTINGS | {
            "network.host": HOST,
            "http.port": self.port,
            "transport.port": 0,
            "xpack.security.enabled": True,
            "xpack.security.authc.anonymous.roles": "superuser",
            "xpack.license.self_generated.type": "trial",  # for document and field rules
        }
        (home / "config/elasticsearch.yml").write_text(json.dumps(settings))
        options = [*HEAP, *(native.QUICK_START if self.quick else ())]
        options += [f"-Djava.io.tmpdir={home}/tmp", "--add-modules=jdk.incubator.vector"]
        (home / "config/jvm.options").write_text("\n".join(options))
        self.environment |= {
            "ES_JAVA_HOME": str(with_java() / "lib/jvm"),
            "ES_TMPDIR": str(home / "tmp"),
            "CLI_JAVA_OPTS": "-XX:TieredStopAtLevel=1",
        }
        return [home / "bin/elasticsearch"]

    def is_ready(self):
        return is_ready(self.port)
