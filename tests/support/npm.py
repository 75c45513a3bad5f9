"""Packages from npm, installed into the download cache on first use."""

import re
import shutil
import subprocess

from tests.support.machine import CACHE, locked, needs


def node_modules(*packages):
    """Return the `node_modules` folder that holds these packages, each given as `name@version`."""
    needs("npm")
    folder = CACHE / re.sub(r"[@/ ]+", "-", " ".join(["npm", *packages]))
    with locked(CACHE / "npm.lock"):
        if not folder.exists():
            partial = folder.with_name(f"{folder.name}.partial")
            shutil.rmtree(partial, ignore_errors=True)
            flags = ["--prefix", partial, "--no-package-lock", "--ignore-scripts", "--no-audit", "--no-fund"]
            subprocess.run(["npm", "install", *flags, *packages], check=True)
            partial.rename(folder)
    return folder / "node_modules"
