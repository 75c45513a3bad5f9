"""Apache Kafka's jars, and Java processes that cannot outlive the test run."""

import hashlib
import os
import shutil
import subprocess
from pathlib import Path

from tests.support.machine import CACHE, locked, needs

COPY_JARS = "org.apache.maven.plugins:maven-dependency-plugin:3.6.1:copy-dependencies"
QUICK_START = ["-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-XX:-UsePerfData", "-Xshare:auto"]

# A watcher in the JVM's process group ends the group when the owner is gone, however it went.
TIED_TO_OWNER = 'owner=$1; shift; (while kill -0 "$owner" 2>&-; do sleep 0.5; done; kill -9 0) & exec "$@"'


def classpath(name="kafka"):
    """The jars that `NAME-jars/pom.xml` lists, fetched by Maven on first use."""
    needs("java", "mvn")
    pom = Path(__file__).with_name(f"{name}-jars") / "pom.xml"
    jars = CACHE / f"{name}-{hashlib.sha256(pom.read_bytes()).hexdigest()[:10]}"
    with locked(CACHE / f"{name}.lock"):
        if not jars.exists():
            partial = jars.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            run(
                *("mvn", "-B", "-q", "-f", pom, COPY_JARS, f"-DoutputDirectory={partial}"),
                f"-DmarkersDirectory={partial}",
                timeout=900,
            )
            partial.rename(jars)
    return f"{jars}/*"


def compiled(source):
    """Compile a Kafka Streams application of one file, once. Return its class path."""
    needs("javac")
    jars = classpath("streams")
    classes = CACHE / f"{source.stem}-{hashlib.sha256(source.read_bytes()).hexdigest()[:10]}"
    with locked(CACHE / "streams.lock"):
        if not classes.exists():
            partial = classes.with_suffix(".partial")
            run("javac", *(f"-J{flag}" for flag in QUICK_START), "-cp", jars, "-d", partial, source)
            partial.rename(classes)
    return f"{classes}:{jars}"


def java(main_class, *args, flags=QUICK_START, heap="256m", log_level="warn", path=None):
    return [
        *("java", *flags, f"-Xmx{heap}", "-Djava.net.preferIPv4Stack=true"),
        f"-Dorg.slf4j.simpleLogger.defaultLogLevel={log_level}",
        *("-cp", path or classpath(), main_class, *map(str, args)),
    ]


def run(*command, stdin="", timeout=180):
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=timeout)
    assert done.returncode == 0, f"{command[0]} failed:\n{done.stdout[-3000:]}\n{done.stderr[-3000:]}"
    return done.stdout


def spawn(command, log, owner=None):
    """Start a process group that ends with the process `owner` (this one by default)."""
    with log.open("ab") as output:
        return subprocess.Popen(
            ["sh", "-c", TIED_TO_OWNER, "sh", str(owner or os.getpid()), *command],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
