"""The makers' own builds, and a Java to run them."""

import os
import shutil
import subprocess
import tempfile
import zipfile
from pathlib import Path

from reranker.launcher import native, places

DEPENDENCY_PLUGIN = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1"


def with_java(version="2.19.1"):
    """The folder of a conda-forge OpenSearch, whose JDK is in `lib/jvm`. The default's is 21."""
    cache = places.cache_folder()
    native.NativeNode(cache, cache).install(version)
    return cache / f"opensearch-{version}"


def mvn(*arguments):
    if not shutil.which("mvn"):
        raise RuntimeError("`make test-engines` needs Maven. Install it, so that `mvn` is on PATH.")
    java_options = f"-XX:TieredStopAtLevel=1 {os.environ.get('MAVEN_OPTS', '')}"
    done = subprocess.run(
        ["mvn", "--batch-mode", "--quiet", *map(str, arguments)],
        env=os.environ | {"MAVEN_OPTS": java_options},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise RuntimeError(f"Maven failed:\n{done.stdout}{done.stderr}")


def unpacked(artifact):
    """The folder that holds what is in the zip `group:name:version`. It is fetched once."""
    cache = places.claim(places.cache_folder() / "maven")
    folder = cache / "-".join(artifact.split(":")[1:])
    with places.locked(cache / "lock", "fetching from Maven"):
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=cache) as scratch:
                wanted = [f"-Dartifact={artifact}:zip", f"-DoutputDirectory={scratch}"]
                mvn(f"{DEPENDENCY_PLUGIN}:copy", *wanted)
                [archive], contents = Path(scratch).glob("*.zip"), Path(scratch, "contents")
                with zipfile.ZipFile(archive) as opened:
                    opened.extractall(contents)
                for path in (contents, *contents.rglob("*")):  # zipfile drops the modes
                    path.chmod(0o755)
                contents.rename(folder)
    return folder


def class_path(pom):
    """The jars that `pom` depends on."""
    cache = places.claim(places.cache_folder() / "maven")
    with (
        places.locked(cache / "lock", "fetching from Maven"),
        tempfile.NamedTemporaryFile() as file,
    ):
        mvn("--file", pom, f"{DEPENDENCY_PLUGIN}:build-classpath", f"-Dmdep.outputFile={file.name}")
        return Path(file.name).read_text()
