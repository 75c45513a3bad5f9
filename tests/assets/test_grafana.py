"""The Grafana dashboard matches Grafana's schema. test_scraping_the_demo.py runs its queries."""

import copy
import itertools
import json
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.machine import ROOT, needs
from tests.support.npm import node_modules

DASHBOARD = json.loads((ROOT / "assets/grafana/geowatch.json").read_text())
FLAGS = "--noEmit --strict --skipLibCheck --target es2022 --lib es2022 --module preserve --pretty false"


def changed(panel_type, change):
    dashboard = copy.deepcopy(DASHBOARD)
    change(next(panel for panel in dashboard["panels"] if panel["type"] == panel_type))
    return dashboard


@pytest.mark.slow
def test_it_passes_the_type_check_that_faulty_copies_fail(tmp_path):
    needs("node")
    modules = node_modules("@grafana/schema@13.2.3", "typescript@5.9.3")
    (tmp_path / "node_modules").symlink_to(modules)
    shutil.copy(Path(__file__).with_name("grafana.ts"), tmp_path)
    faulty = {
        "wrong_value.ts": changed("stat", lambda panel: panel["options"].update(textMode="names")),
        "unknown_option.ts": changed("heatmap", lambda panel: panel["options"].update(cellGaps=1)),
        "unknown_style.ts": changed(
            "timeseries", lambda panel: panel["fieldConfig"]["defaults"]["custom"].update(fill=1)
        ),
        "missing_key.ts": changed("table", lambda panel: panel["gridPos"].pop("w")),
    }
    files = {"shipped.ts": DASHBOARD, **faulty}
    for name, dashboard in files.items():
        source = (
            f"export const dashboard: import('./grafana').DashboardFile = {json.dumps(dashboard, indent=2)};"
        )
        (tmp_path / name).write_text(source)
    command = ["node", modules / "typescript/bin/tsc", *FLAGS.split(), *files]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    failed = {line.partition("(")[0] for line in output.splitlines() if not line.startswith(" ")}
    assert failed == set(faulty), output


def test_panels_have_their_own_ids_and_do_not_overlap():
    panels = DASHBOARD["panels"]
    assert len({panel["id"] for panel in panels}) == len(panels)
    squares = [
        square
        for at in (panel["gridPos"] for panel in panels)
        for square in itertools.product(range(at["x"], at["x"] + at["w"]), range(at["y"], at["y"] + at["h"]))
    ]
    assert len(set(squares)) == len(squares)
    assert max(x for x, _ in squares) == 23
