"""A made-up shop on loopback, with three kinds of paging."""

import json
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qsl, urlsplit

_PLACES = [("Oslo", "Norway"), ("Lyon", "France"), ("京都", "Japan"), ("Recife", "Brazil"), ("Mombasa", "Kenya")]
_NAMES = ["Ada", "Björn", "Chika", "Dara", "Émile", "Femi", "Gita", "Hugo"]
_GOODS = ["kettle", "lamp", "rug", "stool", "teapot", "vase"]


@cache
def _records() -> dict[str, list[dict[str, Any]]]:
    chance = random.Random(1)

    def moment() -> str:
        instant = datetime(2025, 1, 1, tzinfo=UTC) + timedelta(seconds=chance.randrange(365 * 86400))
        return instant.strftime("%Y-%m-%dT%H:%M:%SZ")

    def customer(number: int) -> dict[str, Any]:
        city, country = chance.choice(_PLACES)
        address = {"city": city, "country": country, "postCode": f"{chance.randrange(10_000):05}"}
        return {"id": number, "name": chance.choice(_NAMES), "signedUpAt": moment(), "address": address}

    def order(number: int) -> dict[str, Any]:
        bought = chance.sample(products, chance.randint(1, 3))
        return {
            "id": number,
            "customerId": chance.randint(1, 1200),
            "placedAt": moment(),
            "total": {"amount": round(sum(product["price"] for product in bought), 2), "currency": "EUR"},
            "productIds": [product["id"] for product in bought],
        }

    products: list[dict[str, Any]] = [
        {"id": number, "name": f"{chance.choice(_GOODS)} no. {number}", "price": chance.randrange(500, 9000) / 100}
        for number in range(1, 61)
    ]
    return {
        "/products": products,
        "/customers": [customer(number) for number in range(1, 1201)],
        "/orders": [order(number) for number in range(1, 5001)],
    }


class _Shop(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        url = urlsplit(self.path)
        query, records = dict(parse_qsl(url.query)), _records().get(url.path)
        numbers = [query.get("offset") or query.get("after") or "0", query.get("limit", "25")]
        if records is None:
            return self._answer(404, {"error": f"The shop has only {', '.join(_records())}."})
        if not all(number.isdecimal() for number in numbers):
            return self._answer(400, {"error": "offset, after and limit are whole numbers."})
        start, limit = map(int, numbers)
        rows, stop = records[start : start + limit], start + limit
        if url.path == "/customers":
            return self._answer(200, {"data": rows, "total": len(records)})
        if url.path == "/orders":
            return self._answer(200, {"data": rows, "next": str(stop) if stop < len(records) else None})
        return self._answer(200, rows, f'<?after={stop}&limit={limit}>; rel="next"' if stop < len(records) else None)

    def _answer(self, status: int, document: Any, link: str | None = None) -> None:
        body = json.dumps(document).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        if link:
            self.send_header("Link", link)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """The demo's output is the sync's, not the server's."""


@contextmanager
def serve_shop() -> Iterator[str]:
    _records()
    with ThreadingHTTPServer(("127.0.0.1", 0), _Shop) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
