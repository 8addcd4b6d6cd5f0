"""A sample API, and a project that syncs it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tapwell.core.errors import DefinitionError
from tapwell.demo.shop_api import serve_shop
from tapwell.project import Project

QUERY = """\
select c.address__country as country, count(*) as orders, round(sum(o.total__amount), 2) as revenue
from shop.orders o join shop.customers c on c.id = o.customer_id
group by country order by revenue desc"""

_MARK = "# The sample shop of `tapwell demo`."
_SOURCE = f"""\
# yaml-language-server: $schema=../.tapwell/source.schema.json
{_MARK}
base_url: URL
key: id
tables:
  customers:
    path: /customers
    rows: data
    paging: {{type: offset, param: offset, size_param: limit, size: 200, total: total}}
  orders:
    path: /orders
    rows: data
    paging: {{type: cursor, param: after, next: next, size_param: limit, size: 500}}
    mode: merge
  products:
    path: /products
    paging: {{type: link}}
"""


@contextmanager
def demo_project(folder: Path) -> Iterator[tuple[Project, str]]:
    """The API answers inside the block. An earlier demo keeps its edits, and gets the API's new address."""
    source = folder / "sources" / "shop.yaml"
    text = source.read_text(encoding="utf-8") if source.exists() else _SOURCE
    is_fresh = not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))
    if not is_fresh and not (source.exists() and _MARK in text):
        raise DefinitionError("value-invalid", f"{folder} already holds other files.", "Name a new or empty folder.")
    with serve_shop() as url:
        project = Project.init(folder)
        (folder / "sources" / "example.yaml.sample").unlink(missing_ok=True)
        source.write_text(re.sub(r"(?m)^base_url: .*", f"base_url: {url}", text), encoding="utf-8")
        yield project, url
