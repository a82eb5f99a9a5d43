"""An engine that is a plain Java process."""

import json
import logging
import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from indexer.basics import atomic
from indexer.errors import EvenrankError
from reranker.launcher import places
from reranker.launcher.node import HEAP, HOST, JAVA_FOR_VERSION, SETTINGS, STOP_SECONDS, Running

logger = logging.getLogger(__name__)

# What `bin/opensearch` would pass. That script runs four more JVMs to work it out.
_JAVA_OPTIONS = (
    *HEAP,
    "-XX:MaxDirectMemorySize=512m",
    "-XX:-UsePerfData",  # a killed engine would leave that file behind
    "-Dfile.encoding=UTF-8",
    "-Djava.awt.headless=true",
    "-Djava.locale.providers=SPI,CLDR",
    "-Djna.nosys=true",
    "-Dio.netty.noUnsafe=true",
    "-Dio.netty.noKeySetOptimization=true",
    "-Dio.netty.recycler.maxCapacityPerThread=0",
    "-Dio.netty.allocator.numDirectArenas=0",
    "-Dlog4j.shutdownHookEnabled=false",
    "-Dlog4j2.disable.jmx=true",
    "-Dopensearch.distribution.type=tar",
)
_FULL_SPEED = ("-XX:+UseG1GC", "--add-modules=jdk.incubator.vector")
# The optimising compiler costs half of a start's work, and a short life never repays it.
QUICK_START = ("-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1")
LOG_TO_CONSOLE = """\
appender.console.type = Console
appender.console.name = console
appender.console.layout.type = PatternLayout
appender.console.layout.pattern = %d{ISO8601} %p %c{1} %m%n
rootLogger.level = info
rootLogger.appenderRef.console.ref = console
"""


class NativeNode:
    """Keeps its state in `folder`, and installs engines under `cache`."""

    def __init__(self, folder: Path, cache: Path) -> None:
        self.folder = folder
        self.cache = cache
        self._record = folder / "process.json"
        self._output = folder / "engine.log"
        self._work = folder / "work"
        self._signature = f"-Dopensearch.path.conf={self._work}"
        self._child: subprocess.Popen[bytes] | None = None

    def install(self, version: str) -> None:
        packages = [f"opensearch =={version}", f"openjdk {JAVA_FOR_VERSION[version]}.*"]
        install(self._prefix(version), packages, f"OpenSearch {version} and Java (350 MB)")

    def start(self, version: str, port: int, *, quick: bool) -> None:
        prefix = self._prefix(version)
        # An older engine cannot open a newer one's data.
        data = self.folder / f"data-{version}"
        self._prepare(data)
        settings = SETTINGS | {
            "network.host": HOST,
            "http.port": port,
            "transport.port": 0,
            "node.portsfile": "true",
            "path.data": data,
            "path.logs": self._work,
        }
        command = java_command(prefix, prefix / "libexec/opensearch", self._work, quick=quick)
        command += [f"-E{name}={value}" for name, value in settings.items()]
        account = places.engine_account()
        with self._output.open("wb") as output:
            self._child = subprocess.Popen(
                command,
                cwd=self._work,
                # None of the caller's secrets or Java options; any path can be spelled.
                env={"LC_ALL": "C.UTF-8"},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                user=account.pw_uid if account else None,
                group=account.pw_gid if account else None,
                extra_groups=[] if account else None,
            )
        atomic.write_text(self._record, json.dumps({"pid": self._child.pid, "version": version}))

    def running(self) -> Running | None:
        process = self._process()
        if process is None:
            return None
        try:
            # The engine writes this once it holds the port, so a stranger there is never ours.
            port = int((self._work / "http.ports").read_text().rpartition(":")[2])
        except FileNotFoundError:
            port = None
        version = json.loads(self._record.read_text())["version"]
        return Running(version, port, f"process {process.pid}, data and log in {self.folder}")

    def log(self) -> str:
        return self._output.read_text(errors="replace")

    def stop(self, *, kill: bool = False) -> None:
        if process := self._process():
            with suppress(psutil.NoSuchProcess):
                if not kill:
                    process.terminate()
                    _wait_for_end(process)
                process.kill()
                _wait_for_end(process)
        if self._child:
            self._child.wait()
        self._record.unlink(missing_ok=True)

    def remove(self) -> None:
        self.stop(kill=True)
        shutil.rmtree(self.folder, ignore_errors=True)

    def _prefix(self, version: str) -> Path:
        return self.cache / f"opensearch-{version}"

    def _prepare(self, data: Path) -> None:
        """The engine's account gets two folders, and we never write inside them afterwards."""
        places.claim(self.folder)
        shutil.rmtree(self._work, ignore_errors=True)
        self._work.mkdir(mode=0o700)
        data.mkdir(mode=0o700, exist_ok=True)
        logging_file = self._work / "log4j2.properties"
        logging_file.write_text(LOG_TO_CONSOLE)
        if account := places.engine_account():
            for path in (logging_file, self._work, data):
                os.chown(path, account.pw_uid, account.pw_gid)

    def _process(self) -> psutil.Process | None:
        if self._child and self._child.poll() is None:
            return psutil.Process(self._child.pid)
        try:
            process = psutil.Process(json.loads(self._record.read_text())["pid"])
            # After a crash or a reboot, the number may belong to any other program.
            return process if self._signature in process.cmdline() else None
        except (FileNotFoundError, ValueError, psutil.Error):
            return None


def java_command(prefix: Path, home: Path, work: Path, *, quick: bool) -> list[str]:
    """Runs the OpenSearch in `home` on the Java in `prefix`, with its configuration in `work`."""
    agent = home / "agent/opensearch-agent.jar"  # OpenSearch 3's sandbox
    return [
        str(prefix / "lib/jvm/bin/java"),
        *_JAVA_OPTIONS,
        *(QUICK_START if quick else _FULL_SPEED),
        f"-javaagent:{agent}" if agent.exists() else "-Djava.security.manager=allow",
        f"-Djava.io.tmpdir={work}",
        f"-Dopensearch.path.home={home}",
        f"-Dopensearch.path.conf={work}",
        *("-cp", f"{home}/lib/*", "org.opensearch.bootstrap.OpenSearch"),
    ]


def install(prefix: Path, packages: list[str], what: str) -> None:
    """Fetch conda-forge's `packages` into the folder `prefix`, unless they are there already."""
    cache = places.claim(prefix.parent)
    finished = prefix / "installed"
    with places.locked(cache / f"{prefix.name}.lock", f"installing {what}"):
        if finished.exists():
            return
        logger.info("Downloading %s to %s", what, cache)
        shutil.rmtree(prefix, ignore_errors=True)  # what an interrupted install left
        failure = _download(packages, prefix)
        if failure:
            raise EvenrankError(
                f"Cannot download {what} from conda-forge: {failure}\n"
                "Check the network (HTTPS_PROXY is honoured) and the free disk space, "
                "or use a server that you already have."
            )
        finished.touch()


def _download(packages: list[str], prefix: Path) -> str | None:
    """Return the reason if it fails."""
    command = [sys.executable, "-P", "-m", "reranker.launcher.download", str(prefix), *packages]
    # The child ends when its input closes; the umask lets the engine's account read the files.
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, umask=0o022
    ) as child:
        assert child.stdout
        reason: str = child.stdout.read().strip() or "the installer was interrupted"
        return reason if child.wait() else None


def _wait_for_end(process: psutil.Process) -> None:
    deadline = time.monotonic() + STOP_SECONDS
    while time.monotonic() < deadline:
        # In a container nobody may reap it; its files are closed once its last thread ends.
        ended = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
        try:
            process.wait(0.05)
            return
        except psutil.TimeoutExpired:
            if ended:
                return
