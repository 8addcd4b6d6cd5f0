"""The first half of a run: from the API's pages to a stage."""

from contextlib import aclosing

from tapwell.destinations.state import TableState
from tapwell.records.shaper import Shaper
from tapwell.runs.intake import Intake
from tapwell.runs.plan import TablePlan
from tapwell.runs.receipt import Reporter
from tapwell.runs.stage import Stage
from tapwell.sources.client import Client
from tapwell.sources.paging.kinds import Counted, Paged
from tapwell.sources.paging.progress import Progress
from tapwell.sources.paging.totals import expected_rows


async def read_into(
    stage: Stage,
    plan: TablePlan,
    state: TableState,
    client: Client,
    reporter: Reporter,
    *,
    first_page_only: bool = False,
) -> None:
    shaper = Shaper(stage.shape, key=plan.key, stored=[column.keys for column in state.columns])
    shaper.has_rows = stage.count > 0
    context, walks, receipt = plan.context(stage.now), dict(stage.walks), reporter.receipt
    receipt.rows = stage.count
    _account(plan, walks, reporter)
    async with Intake(stage, shaper) as intake:
        for number, endpoint in enumerate(plan.endpoints):
            saved = walks.get(name := str(number))
            if saved and saved.stopped_because:
                continue
            async with aclosing(endpoint.pages(client, context, reporter, key=plan.key, saved=saved)) as steps:
                async for step in steps:
                    walks[name] = step.progress
                    receipt.rows += len(step.page.rows) if step.page else 0
                    _account(plan, walks, reporter)
                    await intake.add(name, step)
                    if first_page_only and step.progress.reached:
                        break


def _account(plan: TablePlan, walks: dict[str, Progress], reporter: Reporter) -> None:
    receipt, paging = reporter.receipt, plan.endpoints[0].paging
    receipt.pages = sum(walk.pages for walk in walks.values())
    endings = [walk.stopped_because for walk in walks.values() if walk.stopped_because]
    receipt.stopped_because = "; ".join(dict.fromkeys(endings)) if len(endings) == len(plan.endpoints) else None
    totals = [expected_rows(paging, walk) for walk in walks.values()] if isinstance(paging, Paged) else []
    if totals and None not in totals:
        receipt.total = sum(filter(None, totals))
        receipt.total_met = all(
            walk.reached >= (total or 0) for walk, total in zip(walks.values(), totals, strict=True)
        )
    reporter.announce()


def standing_rows(plan: TablePlan, stage: Stage) -> int:
    """How many different rows the API had throughout the walk, by its own total. Endpoints may share rows."""
    paging = plan.endpoints[0].paging
    if not isinstance(paging, Counted) or paging.total_is == "estimate":
        return 0
    return max((walk.total or 0) - walk.gained for walk in stage.walks.values())
