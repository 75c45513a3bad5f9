"""How quickly the dashboard answers, with 1,000 partitions and 5,000 cells, and with 1,000 groups.

The real `geowatch` command runs in a pseudo-terminal of 160×50. A server in this process gives it fixed
answers of that size, whose rates change at every poll, so only the dashboard's own work is measured.

- First paint: from starting the process until the verdict is on the terminal.
- A key: from writing it to the terminal until text that only its effect draws comes back. Polling goes on.
- Idle: the process's CPU time over wall time, with no key pressed.
- The large cluster has 100 topics of 100 partitions, with ten groups each. As the exporter does, the server
  sends only the partitions that the request allows. `geowatch status` is timed on it from start to exit.

The CPU column is the dashboard's own time, which says more than wall time on a busy machine.
"""

import argparse
import asyncio
import contextlib
import fcntl
import functools
import itertools
import os
import pty
import re
import statistics
import struct
import subprocess
import sys
import termios
import time

import psutil
from aiohttp import web

from geowatch.api.model import Identity
from geowatch.api.salting import Salted
from tests.support.machine import free_port
from tests.tui import incident

PARTITIONS, CELLS = 1000, 5000
KEY_SECONDS, LOAD_SECONDS, PAINT_SECONDS, IDLE_SHARE = 0.1, 0.5, 1.5, 0.05
RATES = [9000] + [2000 - n for n in range(1, PARTITIONS)]
COLOURS = re.compile(rb"\x1b\[[0-9;]*m")


def answers():
    """Return the response bodies of each route, which the server repeats in a cycle."""
    cells = incident.cells(count=CELLS)
    busier = [cell.model_copy(update={"rate": cell.rate * 1.1}) for cell in cells.cells]
    models = {
        "whoami": [Identity(name="bench", scopes=["read", "write"], version="1")],
        "state": [incident.state([rate + more for rate in RATES]) for more in (0, 150)],
        "adoption": [incident.adoption()],
        "validator": [incident.validator()],
        "usual": [incident.usual()],
        "history": [incident.history()],
        "cells": [cells, cells.model_copy(update={"cells": busier})],
        "few cells": [incident.cells(count=30)],
        "salted": [Salted(topic=incident.TOPIC, version=2, entries=incident.ENTRIES)],
        "plan": [incident.plan().model_copy(update={"rates_before": RATES, "rates_after": RATES[::-1]})],
    }
    return {
        name: itertools.cycle([model.model_dump_json() for model in turns]) for name, turns in models.items()
    }


@functools.cache
def large_state(limit, topic, group, more):
    return incident.large_state(limit and int(limit), (topic, group), more=more).model_dump_json()


@contextlib.asynccontextmanager
async def serving(large=False):
    bodies, port, more = answers(), free_port(), itertools.cycle((0, 15))

    async def answer(request):
        name = "few cells" if "partition" in request.query else request.path.rsplit("/", 1)[1]
        if large and name == "state":
            query = (request.query.get(key) for key in ("max_partitions", "topic", "group"))
            return web.Response(text=large_state(*query, next(more)), content_type="application/json")
        return web.Response(text=next(bodies[name]), content_type="application/json")

    runner = web.ServerRunner(web.Server(answer, access_log=None))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    yield f"http://127.0.0.1:{port}"
    await runner.cleanup()


class Terminal:
    def __init__(self, url):
        self.master_fd, child_fd = pty.openpty()
        fcntl.ioctl(child_fd, termios.TIOCSWINSZ, struct.pack("HHHH", 50, 160, 0, 0))
        env = {"TERM": "xterm-256color", "COLORTERM": "truecolor", "LANG": "C.UTF-8"}
        command = [sys.executable, "-m", "geowatch", "--url", url]
        self.output, self.new_output = b"", asyncio.Event()
        self.child = subprocess.Popen(command, stdin=child_fd, stdout=child_fd, stderr=child_fd, env=env)
        self.child_fd = child_fd
        asyncio.get_running_loop().add_reader(self.master_fd, self._read)

    def _read(self):
        self.output += os.read(self.master_fd, 1 << 20)
        self.new_output.set()

    def cpu(self):
        return sum(psutil.Process(self.child.pid).cpu_times()[:2])

    async def wait_for(self, text):
        async with asyncio.timeout(60):
            while text.encode() not in COLOURS.sub(b"", self.output):
                self.new_output.clear()
                await self.new_output.wait()

    async def time_key(self, key, text):
        """Press a key, and return the wall and CPU seconds until `text` shows."""
        await asyncio.sleep(0.25)
        self.output, cpu, start = b"", self.cpu(), time.perf_counter()
        os.write(self.master_fd, key.encode())
        await self.wait_for(text)
        return time.perf_counter() - start, self.cpu() - cpu

    async def idle(self, seconds):
        await asyncio.sleep(1)
        cpu, start = self.cpu(), time.perf_counter()
        await asyncio.sleep(seconds)
        return (self.cpu() - cpu) / (time.perf_counter() - start)

    def close(self):
        asyncio.get_running_loop().remove_reader(self.master_fd)
        self.child.kill()
        self.child.wait()
        os.close(self.master_fd)
        os.close(self.child_fd)


async def first_paint(url, text):
    start = time.perf_counter()
    with contextlib.closing(Terminal(url)) as terminal:
        await terminal.wait_for(text)
        return time.perf_counter() - start, terminal.cpu()


async def measure(terminal, presses, idle_seconds):
    keys, idle = {}, {}

    async def press(name, key, text):
        keys.setdefault(name, []).append(await terminal.time_key(key, text))

    await terminal.wait_for("Top cells on partition 0")
    idle["Streams"] = await terminal.idle(idle_seconds)
    os.write(terminal.master_fd, b"\t")
    for n in range(1, presses + 1):
        await press("next partition", "j", f"Top cells on partition {n} ")
    await press("switch screen", "2", "Export map")
    await terminal.wait_for("5,000")
    idle["Cells"] = await terminal.idle(idle_seconds)
    for cell in incident.cells(count=presses + 1).cells[1:]:
        await press("next cell", "j", f"{cell.lat:.4f}, {cell.lon:.4f}")
    for _ in range(presses // 5):
        await press("switch screen", "1", "All partitions")
        await press("switch screen", "2", "Export map")
        await press("open the plan", "a", "Cancel")
        await terminal.wait_for("Predicted")
        await press("close it", "\r", "PLACE")
    await press("sort cells", "s", "PLACE↑")
    for arrow in "↓↑" * (presses // 10):
        await press("sort cells", "S", f"PLACE{arrow}")
    await terminal.time_key("/", "words to search for")
    for n, letter in enumerate("district 12", 1):
        if letter == " ":
            os.write(terminal.master_fd, b" ")
        else:
            await press("filter cells", letter, "5,000 /" + "district 12"[:n])
    return keys, idle


async def measure_large(terminal, presses, idle_seconds):
    await terminal.wait_for("Top cells on partition 0")
    idle = await terminal.idle(idle_seconds)
    moves = [await terminal.time_key("j", f"Summary {n:04}.") for n in range(1, presses + 1)]
    loads = [await terminal.time_key(key, "Partitions · 100") for key in "G" + "k" * (presses // 2)]
    return moves, loads, idle


async def run_status(url):
    start, before = time.perf_counter(), sum(os.times()[2:4])
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "geowatch", "status", "--url", url, stdout=subprocess.PIPE
    )
    output, _ = await process.communicate()
    assert output.startswith(b"OK: 1,000 groups"), output[:200]
    return time.perf_counter() - start, sum(os.times()[2:4]) - before


def verdict(met):
    return "met" if met else "MISSED"


def report(name, timings, target):
    """Print the timings. The target applies to the 95th percentile of wall time."""
    wall = sorted(seconds for seconds, _ in timings)
    high = wall[round(0.95 * (len(wall) - 1))]
    figures = (statistics.median(wall), high, wall[-1], statistics.fmean(cpu for _, cpu in timings), target)
    print(
        f"{name:16}{len(wall):4}", *(f"{seconds * 1000:7.0f}" for seconds in figures), verdict(high < target)
    )


def report_idle(name, share):
    print(f"idle on {name:8}{share:6.1%} of a core, target {IDLE_SHARE:.0%}", verdict(share < IDLE_SHARE))


async def main(quick):
    starts, presses, idle_seconds = (2, 10, 4) if quick else (5, 40, 20)
    async with serving() as url:
        paints = [await first_paint(url, "of its traffic") for _ in range(starts)]
        with contextlib.closing(Terminal(url)) as terminal:
            keys, idle = await measure(terminal, presses, idle_seconds)
    async with serving(large=True) as url:
        large_paints = [await first_paint(url, "Summary 0000.") for _ in range(starts)]
        statuses = [await run_status(url) for _ in range(starts)]
        with contextlib.closing(Terminal(url)) as terminal:
            moves, loads, large_idle = await measure_large(terminal, presses, idle_seconds)
    print(
        f"{'milliseconds':16}{'n':>4}",
        *(f"{title:>7}" for title in ("median", "p95", "most", "CPU", "target")),
    )
    report("first paint", paints, PAINT_SECONDS)
    for name, timings in keys.items():
        report(name, timings, KEY_SECONDS)
    for name, share in idle.items():
        report_idle(name, share)
    print("With 1,000 groups of 100 partitions:")
    report("first paint", large_paints, PAINT_SECONDS)
    report("next group", moves, KEY_SECONDS)
    report("its partitions", loads, LOAD_SECONDS)
    report("status", statuses, PAINT_SECONDS)
    report_idle("Streams", large_idle)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    asyncio.run(main(parser.parse_args().quick))
