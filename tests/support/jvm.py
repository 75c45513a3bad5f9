"""Apache Kafka's jars, and Java processes that cannot outlive the test run."""

import hashlib
import os
import shutil
import subprocess
from pathlib import Path

from tests.support.machine import CACHE, locked, needs

POM = Path(__file__).with_name("kafka-jars") / "pom.xml"
COPY_JARS = "org.apache.maven.plugins:maven-dependency-plugin:3.6.1:copy-dependencies"
QUICK_START = ["-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-XX:-UsePerfData", "-Xshare:auto"]

# A watcher in the JVM's process group ends the group when the owner is gone, however it went.
TIED_TO_OWNER = 'owner=$1; shift; (while kill -0 "$owner" 2>&-; do sleep 0.5; done; kill -9 0) & exec "$@"'


def classpath():
    """Kafka's broker, tools and Java client, fetched by Maven on first use."""
    needs("java", "mvn")
    jars = CACHE / f"kafka-{hashlib.sha256(POM.read_bytes()).hexdigest()[:10]}"
    with locked(CACHE / "kafka.lock"):
        if not jars.exists():
            partial = jars.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            run(
                *("mvn", "-B", "-q", "-f", POM, COPY_JARS, f"-DoutputDirectory={partial}"),
                f"-DmarkersDirectory={partial}",
                timeout=900,
            )
            partial.rename(jars)
    return f"{jars}/*"


def java(main_class, *args, flags=QUICK_START, heap="256m", log_level="warn"):
    return [
        *("java", *flags, f"-Xmx{heap}", "-Djava.net.preferIPv4Stack=true"),
        f"-Dorg.slf4j.simpleLogger.defaultLogLevel={log_level}",
        *("-cp", classpath(), main_class, *map(str, args)),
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
