"""A real Prometheus on loopback."""

import contextlib
import json
import subprocess
import urllib.error
import urllib.parse
import urllib.request

from tests.support.machine import ROOT, free_port, needs
from tests.support.waiting import until

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Prometheus:
    def __init__(self, url):
        self.url = url

    def ask(self, path, **parameters):
        """The `data` of an answer from its API; None while it is starting."""
        try:
            with _DIRECT.open(
                f"{self.url}/api/v1/{path}?{urllib.parse.urlencode(parameters)}", timeout=60
            ) as reply:
                return json.load(reply)["data"]
        except urllib.error.HTTPError as error:
            with error:
                assert error.code == 503, (parameters, error.read())
        except OSError:
            pass
        return None

    def values(self, query):
        """The numbers that a query gives now, one for each series."""
        answer = self.ask("query", query=query) or {"result": ()}
        return [float(series["value"][1]) for series in answer["result"] if series["value"][1] != "NaN"]


@contextlib.contextmanager
def scraping(url, directory):
    """Scrapes the exporter at `url` every second as the job `geowatch`, with the shipped rules."""
    needs("prometheus")
    job = {"job_name": "geowatch", "static_configs": [{"targets": [url.removeprefix("http://")]}]}
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "2s"},
        "rule_files": [str(ROOT / "assets/prometheus/rules.yml")],
        "scrape_configs": [job],
    }
    (directory / "prometheus.yml").write_text(json.dumps(config))
    address, log = f"127.0.0.1:{free_port()}", directory / "prometheus.log"
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=series", f"--web.listen-address={address}"]
    with log.open("wb") as output:
        process = subprocess.Popen(["prometheus", *flags], cwd=directory, stdout=output, stderr=output)
    try:
        prometheus = Prometheus(f"http://{address}")
        until(lambda: prometheus.ask("query", query="1"), log.read_text)
        yield prometheus
    finally:
        process.kill()
        process.wait()
