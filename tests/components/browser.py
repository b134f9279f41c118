"""Pages in a real Chromium, and traces in the real Perfetto page. The browser reaches loopback only."""

import contextlib
import functools
import http.server
import shlex
import tempfile
import threading
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tests.components.location import need, need_program
from tests.components.network import loopback_only
from tests.missing import need_module

_TIMEOUT_MS = 120_000
_QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]

# Perfetto sets `window.ctx` to the trace while it loads its plug-ins, after the import.
_LOADED_OR_REFUSED = "window.ctx?.engine !== undefined || document.querySelector('.pf-modal-dialog')"
_QUERY = """async sql => {
    const result = await window.ctx.engine.query(sql), rows = [];
    for (const row = result.iter({}); row.valid(); row.next())
        rows.push(Object.fromEntries(result.columns().map(name => [name, row.get(name)])));
    return rows;
}"""


@dataclass(frozen=True)
class Visit:
    page: Any  # Playwright's Page
    errors: list[str] = field(default_factory=list)  # Console errors and uncaught exceptions.
    requests: list[str] = field(default_factory=list)  # Every URL asked for, apart from the page's own.


@contextlib.contextmanager
def open_page(path, **options):
    """Open an HTML file. `options` are those of Playwright's `new_page`: `viewport`, `color_scheme`, ..."""
    url = Path(path).resolve().as_uri()
    with loopback_only() as network, _new_page(network, **options) as page:
        visit = Visit(page)

        def on_console(message):
            if message.type == "error":
                visit.errors.append(message.text)

        def on_request(request):
            if request.url != url:
                visit.requests.append(request.url)

        page.on("console", on_console)
        page.on("pageerror", lambda error: visit.errors.append(str(error)))
        page.on("request", on_request)
        page.goto(url)
        yield visit


@contextlib.contextmanager
def open_perfetto(trace_path):
    """Playwright's page of Perfetto, with the trace loaded."""
    web_dist = need("perfetto/web_dist")
    with loopback_only() as network, _serve(network, web_dist, trace_path) as url, _new_page(network) as page:
        page.goto(url)
        page.wait_for_function(f"() => {_LOADED_OR_REFUSED}", polling=100)
        if page.evaluate("() => window.ctx?.engine === undefined"):
            raise AssertionError(f"Perfetto refused {trace_path}: {page.inner_text('.pf-modal-dialog')}")
        yield page


def perfetto_query(trace_path, queries):
    """Import a trace, and return each SQL query's rows as a list of dicts. Times are in nanoseconds."""
    with open_perfetto(trace_path) as page:
        return [page.evaluate(_QUERY, sql) for sql in queries]


@contextlib.contextmanager
def _new_page(network, **options):
    need_module("playwright")
    from playwright.sync_api import sync_playwright

    command = shlex.join([*network.prefix, need_program("chromium")])
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        # Playwright takes a program, not a command. It talks to it over a pipe, which crosses namespaces.
        launcher = Path(folder, "chromium")
        launcher.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        launcher.chmod(0o700)
        with playwright.chromium.launch(executable_path=launcher, args=_QUIET) as browser:
            page = browser.new_page(service_workers="block", **options)
            page.set_default_timeout(_TIMEOUT_MS)
            yield page


@contextlib.contextmanager
def _serve(network, web_dist, trace_path):
    """Serve the page as viztracer does: told that it is there, the page opens /localtrace by itself."""
    answers = {"/vizviewer_info": b"{}", "/file_info": b"{}", "/localtrace": Path(trace_path).read_bytes()}

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            if self.path in answers:
                self.send_response(200)
                self.send_header("Content-Length", str(len(answers[self.path])))
                self.end_headers()
                self.wfile.write(answers[self.path])
            else:
                super().do_GET()

        def log_message(self, *args):
            pass

    address = ("127.0.0.1", network.free_port())
    handler = functools.partial(Handler, directory=web_dist)
    with http.server.ThreadingHTTPServer(address, handler, bind_and_activate=False) as server:
        server.socket.close()
        server.socket = network.socket()
        server.socket.bind(address)
        server.server_activate()
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{address[1]}/"
        finally:
            server.shutdown()
