"""Take the manual's pictures from the running demo: `python -m tests.tui.screenshots`.

It needs tmux, rsvg-convert and pngquant, and takes two minutes, most of them for the lag to build up.
"""

import contextlib
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.tui.picture import save_picture

PICTURES = Path(__file__).parents[2] / "assets" / "screenshots"
SIZE = (130, 38)
HISTORY_SECONDS = 80


class Window:
    """A terminal in a tmux server of its own."""

    def __init__(self, socket):
        self._socket = socket

    def tmux(self, *arguments):
        command = ["tmux", "-u", "-f", "/dev/null", "-S", self._socket, *map(str, arguments)]
        return subprocess.run(command, check=True, capture_output=True, encoding="utf-8").stdout

    def wait_for(self, text):
        deadline = time.monotonic() + 120
        while text not in (screen := self.tmux("capture-pane", "-p")):
            assert time.monotonic() < deadline, f"{text!r} never showed:\n{screen}"
            time.sleep(0.2)

    def take(self, name, keys, ready):
        self.tmux("send-keys", *keys)
        self.wait_for(ready)
        time.sleep(1)  # the other panels' answers
        path = PICTURES / f"{name}.png"
        save_picture(self.tmux("capture-pane", "-p", "-e", "-N"), SIZE, path)
        subprocess.run(["pngquant", "--nofs", "--speed", "1", "--force", "--output", path, path], check=True)


@contextlib.contextmanager
def demo():
    settings = ["env", "-u", "NO_COLOR", "COLORTERM=truecolor", "GEOWATCH_THEME=dark"]
    command = shlex.join([*settings, sys.executable, "-m", "geowatch", "demo"])
    with tempfile.TemporaryDirectory() as directory:
        window = Window(f"{directory}/tmux")
        window.tmux("new-session", "-d", "-x", SIZE[0], "-y", SIZE[1], command)
        try:
            yield window
        finally:
            window.tmux("kill-server")


def main():
    PICTURES.mkdir(exist_ok=True)
    with demo() as window:
        window.wait_for("SKEWED")
        time.sleep(HISTORY_SECONDS)
        window.take("streams", "w", "Behind partition")
        window.take("cells", "2", "records sampled")
        window.take("plan", "a", "Predicted")
        window.take("dead-letters", ["Enter", "4"], "Payload")


if __name__ == "__main__":
    main()
