"""The floor: fetch every page of one endpoint of api.py, and keep nothing.

download.py URL PAGE_SIZE ROWS [CHILD_URL]
"""

import asyncio
import json
import sys

import aiohttp

CONCURRENCY = 16


async def download(url: str, size: int, rows: int, child_url: str) -> None:
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=CONCURRENCY)) as session:

        async def get(url: str = url, **params: object) -> bytes:
            async with session.get(url, params={"limit": size, **params}, raise_for_status=True) as response:
                return await response.read()

        async def drop(start: int) -> None:
            await (get(offset=start) if url.endswith("offset") else get(page=start // size + 1))

        if url.endswith(("cursor", "changes")):
            cursor = "c0"
            while cursor:
                body = await get(cursor=cursor)
                cursor = json.loads(body[body.rindex(b":") + 1 : -1])
        else:
            await asyncio.gather(*map(drop, range(0, rows, size)))
        if child_url:
            await asyncio.gather(*(get(child_url, id=id) for id in range(1, rows + 1)))


asyncio.run(download(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), "".join(sys.argv[4:])))
