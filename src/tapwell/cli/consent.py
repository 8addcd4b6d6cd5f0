"""Waits for the address that an OAuth2 provider sends the browser to: it arrives here, or the user pastes it."""

import os
import queue
import sys
import threading
import webbrowser
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import urlsplit

from tapwell.cli.reports import tell
from tapwell.core.errors import SourceError
from tapwell.project.logging_in import Login

WAIT_MINUTES = 10


def await_answer(login: Login, *, opens_browser: bool) -> str:
    answers: queue.SimpleQueue[str] = queue.SimpleQueue()
    with _listening(login, answers) as is_listening:
        tell("Open this address in a browser, on any machine, and allow the access:")
        print(login.url, flush=True)
        tell("If the browser ends on a page that does not load, paste that page's address here.")
        # With no screen, the library would start a text browser on top of the prompt.
        has_screen = (
            sys.platform in ("darwin", "win32") or {"DISPLAY", "WAYLAND_DISPLAY", "BROWSER"} & os.environ.keys()
        )
        if opens_browser and has_screen:
            threading.Thread(target=webbrowser.open, args=(login.url,), daemon=True).start()
        threading.Thread(target=_read_pasted, args=(answers, is_listening), daemon=True).start()
        try:
            return answers.get(timeout=WAIT_MINUTES * 60)
        except queue.Empty:
            cause = f"No answer came within {WAIT_MINUTES} minutes."
            raise SourceError("sign-in-failed", cause, "Run `tapwell login` again.") from None


def _read_pasted(answers: queue.SimpleQueue[str], is_listening: bool) -> None:
    # Unbuffered, since a thread that is blocked inside `sys.stdin` would keep Python from exiting.
    with open(0, "rb", buffering=0, closefd=False) as stdin:
        pasted = next((line for line in stdin if line.strip()), b"")
    if pasted or not is_listening:
        answers.put(pasted.decode(errors="replace"))


@contextmanager
def _listening(login: Login, answers: queue.SimpleQueue[str]) -> Iterator[bool]:
    class Callback(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            is_answer = login.is_answer(self.path)
            self.send_response(200 if is_answer else 400)
            self.send_header("Content-Type", "text/plain; charset=utf-8")
            self.end_headers()
            self.wfile.write(
                b"You can close this page." if is_answer else b"This is not the answer that Tapwell waits for."
            )
            if is_answer:
                answers.put(self.path)

        def log_message(self, format: str, *args: Any) -> None:
            """The address holds the code."""

    target = urlsplit(login.redirect_uri)
    try:
        is_here = target.scheme == "http" and target.hostname in ("127.0.0.1", "localhost")
        server = ThreadingHTTPServer(("127.0.0.1", target.port or 80), Callback) if is_here else None
    except OSError as error:
        tell(f"Port {target.port or 80} cannot be listened on ({error.strerror}), so the address must be pasted.")
        server = None
    if server is None:
        yield False
        return
    with server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield True
        finally:
            server.shutdown()
