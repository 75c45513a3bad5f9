"""Schema registries on loopback: a real Apicurio, and a stub for what Apicurio cannot stage."""

import contextlib
import json
import os
import shutil
import signal
import tarfile
import threading
import urllib.parse
import urllib.request
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from geowatch.config.registry import RegistrySettings
from tests.support import jvm
from tests.support.machine import CACHE, free_port, locked, needs
from tests.support.waiting import until

APICURIO_VERSION = "2.3.1.Final"


def _apicurio_jar():
    """Fetch Apicurio with Maven on first use."""
    needs("java", "mvn")
    home = CACHE / f"apicurio-{APICURIO_VERSION}"
    with locked(CACHE / "apicurio.lock"):
        if not home.exists():
            partial = CACHE / "apicurio.partial"
            shutil.rmtree(partial, ignore_errors=True)
            jvm.run(
                *("mvn", "-B", "-q", "org.apache.maven.plugins:maven-dependency-plugin:3.6.1:copy"),
                f"-Dartifact=io.apicurio:apicurio-registry-app:{APICURIO_VERSION}:tar.gz:all",
                f"-DoutputDirectory={partial}",
                timeout=900,
            )
            [archive] = partial.glob("*.tar.gz")
            with tarfile.open(archive) as opened:
                opened.extraction_filter = getattr(tarfile, "data_filter", None)
                opened.extractall(partial)
            archive.unlink()
            partial.rename(home)
    return home / f"apicurio-registry-app-{APICURIO_VERSION}-runner.jar"


class Apicurio:
    """A real registry that keeps its schemas in memory."""

    def __init__(self, directory):
        self._log, self._port = directory / "apicurio.log", free_port()
        self.url = f"http://127.0.0.1:{self._port}/apis/ccompat/v6"

    def __enter__(self):
        flags = [*jvm.QUICK_START, "-Xmx300m", "-Djava.net.preferIPv4Stack=true"]
        address = ["-Dquarkus.http.host=127.0.0.1", f"-Dquarkus.http.port={self._port}"]
        self._process = jvm.spawn(["java", *flags, *address, "-jar", _apicurio_jar()], self._log)
        try:
            until(self._answers, "Apicurio answers", timeout=180)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def _answers(self):
        assert self._process.poll() is None, self._log.read_text()[-3000:]
        with contextlib.suppress(OSError), urllib.request.urlopen(f"{self.url}/subjects", timeout=30):
            return True

    @contextlib.contextmanager
    def frozen(self):
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)


class StubRegistry:
    """Answers as Confluent's registry does. It can also fail, ask for a login, use TLS and give GUIDs."""

    def __init__(self, tls=None):
        self.routes = {}
        self.requests = []
        """The path and the headers of each request."""
        self.failure = None
        """A status and a body to give instead of every answer."""
        self.authorization = None
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), self._handler())
        if tls is not None:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        # A port can be used again, but a process remembers the schemas of each URL.
        self._base = f"/{uuid.uuid4().hex}"
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._server.server_port}{self._base}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def settings(self, **keys):
        return RegistrySettings(**{"url": self.url, "timeout": 60} | keys)

    def add(self, schema, kind="AVRO", references=None, schema_id=None):
        """Register a schema, and return its framing. `references` has the text of each by name."""
        schema_id = schema_id or len(self.routes) + 1
        for name, text in (references or {}).items():
            self.routes[f"/subjects/{urllib.parse.quote(name, safe='')}/versions/1"] = _answer(text, kind, ())
        by_guid = isinstance(schema_id, uuid.UUID)
        self.routes[f"/schemas/{'guids' if by_guid else 'ids'}/{schema_id}"] = _answer(
            schema, kind, references
        )
        return b"\1" + schema_id.bytes if by_guid else b"\0" + schema_id.to_bytes(4)

    def _respond(self, path, headers):
        self.requests.append((path, headers))
        if self.failure:
            return self.failure
        if self.authorization not in (None, headers["Authorization"]):
            return 401, {"error_code": 401}
        if path in self.routes:
            return 200, self.routes[path]
        return 404, {"error_code": 40403 if path.startswith("/schemas/ids/") else 404}

    def _handler(self):
        registry = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                path = self.path.removeprefix(registry._base).partition("?")[0]
                status, body = registry._respond(path, self.headers)
                self.send_response(status)
                self.send_header("Location", "/elsewhere")
                self.end_headers()
                self.wfile.write(json.dumps(body).encode())

            def log_message(self, *_):
                pass

        return Handler


def _answer(schema, kind, references):
    listed = [{"name": name, "subject": name, "version": 1} for name in references or ()]
    text = schema if isinstance(schema, str) else json.dumps(schema)
    return {"schema": text, "references": listed} | ({} if kind == "AVRO" else {"schemaType": kind})
