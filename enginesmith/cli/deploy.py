"""`deploy`."""

from typing import Annotated

import typer

from enginesmith.cli.output import JsonOption, print_json, stdout
from enginesmith.errors import InputError
from enginesmith.fleet.connection import check_connection

app = typer.Typer()

_NIGHTLY = "0 2 * * *"


@app.command()
def deploy(
    gpu_pool: Annotated[
        list[str] | None, typer.Option(help="A pool that builds; repeat for more. Default: a100.")
    ] = None,
    recipes: Annotated[
        str | None, typer.Option(help="The folder of recipes, as CPU workers see it.")
    ] = None,
    store: Annotated[
        str | None, typer.Option(help="The store. Default: each CPU worker's ENGINESMITH_STORE.")
    ] = None,
    cron: Annotated[
        str | None, typer.Option(help=f"When every recipe is checked. At first: {_NIGHTLY}.")
    ] = None,
    timezone: Annotated[str | None, typer.Option(help="Of --cron. Default: UTC.")] = None,
    concurrency: Annotated[
        int | None, typer.Option(min=1, help="How many recipes that run works on at once.")
    ] = None,
    notify: Annotated[
        str | None, typer.Option(help="A block to tell, such as slack-webhook/engines.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Register the deployments with a Prefect server. Missing pools become process pools.

    Run again, it keeps the settings that you leave out. An empty value clears one.
    """
    if timezone and not cron:
        raise InputError("--timezone belongs to a schedule. Give --cron too.")
    check_connection()
    from enginesmith.flows.deployments import deployments, register

    wanted = deployments(
        gpu_pool or ["a100"],
        cron or _NIGHTLY,
        timezone or "UTC",
        recipes=recipes,
        store=store,
        concurrency=concurrency,
        notify=notify,
    )
    nightly = register(wanted, reschedule=bool(cron))
    pools = {str(deployment): deployment.pool for deployment in wanted}
    active = (each.schedule for each in nightly.schedules if each.active)
    schedules = [
        " ".join(map(str, each.model_dump(exclude={"day_or"}).values())) for each in active
    ]
    block = nightly.parameters.get("notify")
    if as_json:
        print_json({"deployments": pools, "schedules": schedules, "notify": block})
        return
    lines = [f"{name} runs on {pool}" for name, pool in pools.items()]
    lines.append(f"The nightly's schedule: {', '.join(schedules) or 'none, so it never runs'}")
    lines.append(f"Failures and changes are sent to: {block or 'nobody. See --notify'}")
    stdout.print("\n".join(lines))
