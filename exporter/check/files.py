"""What can be judged without the broker: the config, and the files that it names."""

from exporter.http.access import Access
from exporter.http.server import tls_context
from exporter.validator.supervisor.areas import read_areas_version
from geowatch.brokers import Finding
from geowatch.config.daemon import Config, HttpSettings
from geowatch.config.validator import ValidatorSettings
from geowatch.errors import GeowatchError
from geowatch.text import counted
from geowatch.validation.areas.index import Areas


def config_finding(config: Config) -> Finding:
    validator = (
        f"a validator with {counted(config.validator.workers, 'worker')}" if config.validator else None
    )
    return Finding(
        "ok", "config", f"{counted(len(config.streams), 'stream')} and {validator or 'no validator'}."
    )


def api_finding(http: HttpSettings) -> Finding:
    try:
        Access(http)
        tls_context(http)
    except GeowatchError as error:
        return Finding("failure", "API", str(error), "Mend that file, or the key under [http] that names it.")
    tokens = len(http.tokens) + (http.token_file is not None)
    access = counted(tokens, "token") if tokens else "no token, so it is read-only and for this host only"
    return Finding("ok", "API", f"{'HTTPS' if http.cert_file else 'HTTP'} on {http.listen}; {access}.")


def areas_findings(validator: ValidatorSettings | None) -> tuple[Areas | None, list[Finding]]:
    """Slow: call it in a thread."""
    try:
        edition = read_areas_version(validator)
    except GeowatchError as error:
        return None, [
            Finding("failure", "areas", str(error), "Mend the file, or areas and area_id under [validator].")
        ]
    if edition.areas is None:
        return None, []
    fix = "The layer can be used as it is; mend it at its source."
    return edition.areas, [
        Finding("ok", "areas", f"{counted(len(edition.areas), 'area')} in {edition.source}."),
        *(Finding("warning", "areas", warning, fix) for warning in edition.areas.warnings),
    ]
