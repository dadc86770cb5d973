"""Tells people of failures and changes, through a Prefect notification block."""

import logging
from typing import Any, cast
from uuid import UUID

from prefect.blocks.core import Block
from prefect.events.schemas.automations import AutomationCore
from prefect.runtime import flow_run

from enginesmith.errors import InputError

log = logging.getLogger(__name__)

AUTOMATIONS = ("enginesmith-failed-builds", "enginesmith-crashed-nightly", "enginesmith-late-runs")

_LATE_SECONDS = 1800


def load_block(name: str) -> Any:
    """Return the notification block with a name such as slack-webhook/engines."""
    try:
        block = cast(Block, Block.load(name))
    except ValueError:
        raise InputError(
            f"The Prefect server has no block '{name}'. Give its type and name, as "
            "`prefect block ls` shows them: slack-webhook/engines."
        ) from None
    if not hasattr(block, "notify"):
        raise InputError(f"The block '{name}' sends no notifications. Give one that does.")
    return block


def notify(name: str, subject: str, body: str) -> None:
    """Send a notice with a link to this run. Failing to send it does not fail the run."""
    try:
        block = load_block(name)
        with block.raise_on_failure():
            block.notify(f"{body}\n{flow_run.ui_url}", subject=f"enginesmith: {subject}")
    except Exception as error:  # each block has its own client, and its own errors
        log.error("The notice was not sent through %s: %s", name, error)


def automations(block_id: UUID) -> list[AutomationCore]:
    """Return the automations that report what a run cannot: that it died, or never began."""
    failed, crashed, late = AUTOMATIONS
    ended = "{{ flow_run.name }} ended {{ flow_run.state.name }}"

    def automation(name: str, flows: list[str], subject: str, **trigger: Any) -> AutomationCore:
        body = "{{ flow_run.state.message or '' }}\n{{ flow_run|ui_url }}"
        action = {"block_document_id": block_id, "subject": f"enginesmith: {subject}", "body": body}
        watched = {
            "type": "event",
            "match": {"prefect.resource.id": "prefect.flow-run.*"},
            "match_related": {"prefect.resource.role": "flow", "prefect.resource.name": flows},
            "for_each": ["prefect.resource.id"],
        }
        return AutomationCore.model_validate(
            {
                "name": name,
                "trigger": watched | trigger,
                "actions": [{"type": "send-notification", **action}],
            }
        )

    return [
        automation(failed, ["build-engine"], ended, expect=_events("Failed", "Crashed")),
        automation(crashed, ["rebuild-all"], f"the nightly {ended}", expect=_events("Crashed")),
        automation(
            late,
            ["build-engine", "rebuild-all"],
            "{{ flow.name }} {{ flow_run.name }} has found no worker",
            posture="Proactive",
            after=_events("Late"),
            expect=_events("Running", "Crashed", "Cancelled"),
            within=_LATE_SECONDS,
        ),
    ]


def _events(*states: str) -> list[str]:
    return [f"prefect.flow-run.{state}" for state in states]
