"""Runs several tables side by side, with one client for each source."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from typing import TypeVar

from tapwell.runs.plan import TablePlan
from tapwell.sources.client import Client

TABLES_AT_ONCE = 4

Result = TypeVar("Result")


def run_together(plans: Sequence[TablePlan], work: Callable[[TablePlan, Client], Awaitable[Result]]) -> list[Result]:
    """The event loop has a thread of its own, so this also works where one is running, as in a notebook."""
    with ThreadPoolExecutor(1, "tapwell-run") as thread:
        runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        loop = runner.get_loop()
        task = loop.create_task(_run_all(plans, work))
        try:
            return thread.submit(loop.run_until_complete, task).result()
        except KeyboardInterrupt:
            loop.call_soon_threadsafe(task.cancel)
            raise
        finally:
            thread.submit(runner.close)


async def _run_all(plans: Sequence[TablePlan], work: Callable[[TablePlan, Client], Awaitable[Result]]) -> list[Result]:
    turns = asyncio.Semaphore(TABLES_AT_ONCE)
    clients: dict[str, Client] = {}

    async def run(plan: TablePlan) -> Result:
        async with turns:
            return await work(plan, clients[plan.name.schema])

    async with AsyncExitStack() as stack:
        for plan in plans:
            if plan.name.schema not in clients:
                clients[plan.name.schema] = client = Client(plan.connection)
                stack.push_async_callback(client.close)
        results = await asyncio.gather(*map(run, plans), return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results  # type: ignore[return-value]
