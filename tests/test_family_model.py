"""A family of tables, changed at random and synced in any order, equals the server once all have been synced."""

import random

import pytest
from harness import Reply

INCREMENTAL = {"params": {"since": "{{ since }}"}, "incremental": {"field": "v", "format": "integer", "start": 0}}


class Shop:
    """Orders have lines, comments and, on those, likes. Ids repeat between parents."""

    def __init__(self, seed):
        self.chance, self.orders, self.version, self.is_flaky = random.Random(seed), {}, 0, True

    def some(self, make):
        return {id: make() for id in self.chance.sample(range(4), self.chance.randrange(3))}

    def change(self):
        self.version += 1
        text = lambda: f"v{self.chance.randrange(1000)}"  # noqa: E731
        self.orders[self.chance.randrange(8)] = {
            "v": self.version,
            "gone": self.chance.random() < 0.2,
            "lines": list(self.some(text).values()),
            "comments": self.some(lambda: self.some(text)),
        }

    def answer(self, seen):
        ids = [int(id) for id in seen.path.split("/")[2:]]
        if self.is_flaky and self.chance.random() < 0.08:
            return Reply({}, 400)
        if not ids:
            changed = sorted(self.orders.items(), key=lambda entry: entry[1]["v"])
            return [
                {"id": id} | order | {"comments": None} for id, order in changed if order["v"] >= seen.number("since")
            ]
        comments = self.orders[ids[0]]["comments"]
        if len(ids) == 1:
            return [{"id": id} for id in comments]
        return [{"id": id, "by": by} for id, by in comments.get(ids[1], {}).items()]


@pytest.mark.parametrize("orders", [{}, INCREMENTAL, INCREMENTAL | {"mode": "patch", "version_field": "v"}])
@pytest.mark.parametrize("seed", [1, 2])
def test_every_level_catches_up(api, desk, orders, seed):
    shop = Shop(seed)
    api.serve(shop.answer, "*")
    tables = {
        "orders": orders | {"path": "/o", "unnest": "lines", "deleted_when": "gone=true", "on_delete": "remove"},
        "comments": {"parent": "orders", "path": "/o/{{ parent.id }}"},
        "likes": {"parent": "comments", "path": "/o/{{ parent._parent_id }}/{{ parent.id }}"},
    }
    desk.define({"key": "id", "concurrency": 1}, tables)
    for _ in range(10):
        for _ in range(shop.chance.randint(1, 5)):
            shop.change()
        desk.project.sync(*(f"api.{name}" for name in shop.chance.sample(sorted(tables), 2)), raise_on_failure=False)

    shop.is_flaky = False
    if any(receipt.resumed_rows for receipt in desk.project.sync()):
        desk.project.sync()

    def stored(columns, table):
        return sorted(tuple(row.values()) for row in desk.query(f"select {columns} from api.{table}"))

    kept = sorted((id, order) for id, order in shop.orders.items() if not order["gone"])
    comments = [(id, *comment) for id, order in kept for comment in order["comments"].items()]
    assert stored("id, v", "orders") == [(id, order["v"]) for id, order in kept]
    assert stored("_parent_id, _index, value", "orders__lines") == [
        (id, *line) for id, order in kept for line in enumerate(order["lines"])
    ]
    assert stored("_parent_id, id", "comments") == sorted(comment[:2] for comment in comments)
    assert stored('_parent_parent_id, _parent_id, id, "by"', "likes") == sorted(
        (order, comment, *like) for order, comment, likes in comments for like in likes.items()
    )
