"""conda-forge's OpenSearch, with plugins or as several nodes."""

import json
import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

from reranker.launcher import native
from reranker.launcher.node import HOST, SETTINGS, chosen_version, is_ready
from tests.engines.servers.maven import unpacked, with_java
from tests.engines.servers.process import Server, free_port

SECURITY = "opensearch-security"
ANONYMOUS_ADMIN = Path(__file__).parents[3] / "docker/secured"


class OpenSearch(Server):
    """With the security plugin, callers with a password are checked, and others are admins."""

    def __init__(self, version=None, plugins=(), settings=None, quick=True):
        super().__init__()
        self.version, self.plugins, self.quick = chosen_version(version), plugins, quick
        self.settings = settings or {}

    def prepare(self):
        prefix, config = with_java(self.version), self.folder / "config"
        home = prefix / "libexec/opensearch"
        config.mkdir()
        settings = SETTINGS | {
            "network.host": HOST,
            "http.port": self.port,
            "transport.port": 0,
            "path.data": str(self.folder / "data"),
            "path.logs": str(self.folder / "logs"),
        }
        if self.plugins:
            home = shutil.copytree(home, self.folder / "home")
        for name in self.plugins:
            plugin = unpacked(f"org.opensearch.plugin:{name}:{self.version}.0")
            shutil.copytree(plugin, home / "plugins" / name)
        if SECURITY in self.plugins:
            settings |= secure(home / "plugins" / SECURITY, config)
        (config / "opensearch.yml").write_text(json.dumps(settings | self.settings))
        (config / "log4j2.properties").write_text(native.LOG_TO_CONSOLE)
        return native.java_command(prefix, home, config, quick=self.quick)

    def is_ready(self):
        return is_ready(self.port)


def secure(plugin, config):
    """Write the security plugin's files, and return its settings."""
    shutil.move(plugin / "config", config / SECURITY)
    shutil.copytree(ANONYMOUS_ADMIN, config / SECURITY, dirs_exist_ok=True)
    # The plugin insists on TLS between nodes, even where there is only one.
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=node -keyout key.pem -out cert.pem"
    subprocess.run(make.split(), cwd=config, check=True, capture_output=True)
    return {
        "plugins.security.ssl.transport.pemkey_filepath": "key.pem",
        "plugins.security.ssl.transport.pemcert_filepath": "cert.pem",
        "plugins.security.ssl.transport.pemtrustedcas_filepath": "cert.pem",
        "plugins.security.allow_default_init_securityindex": True,
        "plugins.security.restapi.roles_enabled": ["all_access"],
    }


@contextmanager
def temporary_cluster(size=2):
    """Yield its nodes. The first alone manages the cluster, and notices a loss within a second."""
    transport_ports = [free_port() for _ in range(size)]
    with ExitStack() as stack:
        nodes = []
        for number, port in enumerate(transport_ports):
            settings = {
                "node.name": f"node-{number}",
                "node.roles": ["data", "ingest", *([] if number else ["cluster_manager"])],
                "transport.port": port,
                "discovery.type": "zen",
                "discovery.seed_hosts": f"{HOST}:{transport_ports[0]}",
                "cluster.initial_cluster_manager_nodes": "node-0",
                "cluster.fault_detection.follower_check.interval": "200ms",
                "cluster.fault_detection.follower_check.timeout": "1s",
                "cluster.fault_detection.follower_check.retry_count": "1",
            }
            node = OpenSearch(settings=settings)
            node.set_up()
            stack.push(node)
            node.start()
            nodes.append(node)
        for node in nodes:
            node.wait()
        yield nodes
