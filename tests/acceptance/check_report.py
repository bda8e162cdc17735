#!/usr/bin/env python3
"""Opens a report in headless Chromium, and fails on a console message, a request, or a page with no chart."""

import argparse
import base64
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --hide-scrollbars --remote-debugging-pipe"
)
NO_HOSTS = "--host-resolver-rules=MAP * ~NOTFOUND"  # a request is recorded, and never sent
COUNT_CHARTS = "[...document.querySelectorAll('figure svg')].filter(svg => svg.getBBox().height > 50).length"


class Tab:
    """Speaks the DevTools protocol over pipes, so no port opens and no driver is needed."""

    def __init__(self, commands: TextIO, replies: TextIO) -> None:
        self.events: list[dict[str, Any]] = []
        self._commands, self._replies = commands, replies
        self._session: dict[str, str] = {}
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **target)

    def call(self, method: str, **parameters: Any) -> dict[str, Any]:
        self._commands.write(json.dumps({"id": 1, "method": method, "params": parameters} | self._session) + "\0")
        self._commands.flush()
        while "id" not in (message := self._receive()):
            pass
        if "error" in message:
            sys.exit(f"Chromium refused {method}: {message['error']}")
        return message["result"]

    def wait_for(self, method: str) -> None:
        while not self.seen(method):
            self._receive()

    def seen(self, *methods: str) -> list[dict[str, Any]]:
        return [event["params"] for event in self.events if event.get("method") in methods]

    def _receive(self) -> dict[str, Any]:
        text = "".join(iter(lambda: self._replies.read(1) or sys.exit("Chromium ended early."), "\0"))
        self.events.append(json.loads(text))
        return self.events[-1]


@contextmanager
def open_tab(browser: str) -> Iterator[Tab]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        flags = [*FLAGS.split(), NO_HOSTS, f"--user-data-dir={profile}", *["--no-sandbox"] * (os.geteuid() == 0)]
        # Chromium reads commands from descriptor 3 and replies on 4.
        command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", browser, *flags]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, encoding="utf-8") as process:
            try:
                yield Tab(process.stdin, process.stdout)  # type: ignore[arg-type]
            finally:
                process.terminate()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path)
    parser.add_argument("--screenshot", type=Path, metavar="PNG")
    parser.add_argument("--size", type=int, nargs=2, default=(1320, 1080), metavar=("WIDTH", "HEIGHT"))
    parser.add_argument("--browser", default="chromium", help="a name on PATH, or a path")
    options = parser.parse_args()
    if not options.report.is_file():
        parser.error(f"{options.report} is not a file. Write it with `tfmp report`.")
    if not (browser := shutil.which(options.browser)):
        parser.error(f"There is no {options.browser}. Install Chromium, or name it with --browser.")

    address = options.report.resolve().as_uri()
    width, height = options.size
    with open_tab(browser) as tab:
        for domain in ("Page", "Network", "Log", "Runtime"):
            tab.call(f"{domain}.enable")
        tab.call("Emulation.setDeviceMetricsOverride", width=width, height=height, deviceScaleFactor=1.5, mobile=False)
        tab.events.clear()
        tab.call("Page.navigate", url=address)
        tab.wait_for("Page.loadEventFired")
        charts = tab.call("Runtime.evaluate", expression=COUNT_CHARTS)["result"]["value"]
        picture = base64.b64decode(tab.call("Page.captureScreenshot")["data"])
    if options.screenshot:
        options.screenshot.write_bytes(picture)

    addresses = [event["request"]["url"] for event in tab.seen("Network.requestWillBeSent")]
    requests = [other for other in addresses if other != address and not other.startswith("data:")]
    messages = tab.seen("Log.entryAdded", "Runtime.consoleAPICalled", "Runtime.exceptionThrown")
    print(
        f"{charts} charts, {len(messages)} console messages, {len(requests)} requests", *messages, *requests, sep="\n"
    )
    return 0 if charts and not messages and not requests else 1


if __name__ == "__main__":
    sys.exit(main())
