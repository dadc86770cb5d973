import shutil

import pytest

from enginesmith.errors import InputError, StageError, TransientError
from enginesmith.registry import Registry
from enginesmith.store import open_store
from enginesmith.toolchains.embedded import adapters
from tests.support.cli import enginesmith
from tests.support.models import write_adapter
from tests.support.pipeline import run_build, write_recipe

pytestmark = [pytest.mark.system, pytest.mark.usefixtures("prefect_server")]


@pytest.fixture
def recipes(tmp_path):
    (tmp_path / "recipes").mkdir()
    return tmp_path / "recipes"


def nightly(recipes, **parameters):
    from enginesmith.flows.nightly import rebuild_all

    return {row["recipe"]: row for row in rebuild_all(str(recipes), **parameters)}


def test_failures_stop_no_other_recipe_and_cost_nothing_the_next_night(
    tiny_model, tiny_adapters, recipes, monkeypatch
):
    from prefect.blocks.notifications import CustomWebhookNotificationBlock as Webhook

    (recipes / "broken.yaml").write_text("name: broken\n")
    write_recipe(recipes, tiny_model, name="good")
    write_recipe(recipes, tiny_model, name="wrong", adapters={"a": str(tiny_adapters["tone"])})
    sent = []
    monkeypatch.setattr(Webhook, "notify", lambda _, body, subject: sent.append((subject, body)))
    Webhook(name="team", url="http://127.0.0.1:9").save("team", overwrite=True)
    monkeypatch.setattr(adapters, "split_for_rank", lambda *_: [])

    with pytest.raises(StageError, match="1 rebuilt, 0 unchanged, 2 failed"):
        nightly(recipes, notify="custom-webhook/team")
    ((subject, body),) = sent
    assert "2 failed" in subject
    assert "`model` is required" in body
    assert "not applied" in body
    assert f"good.yaml: rebuilt: {Registry(open_store()).last('good').id[:12]}" in body
    assert "/flow-run/" in body.splitlines()[-1]

    monkeypatch.setattr("enginesmith.flows.nightly.build_planned", None)
    with pytest.raises(StageError, match=r"(?s)0 rebuilt, 1 unchanged, 2 failed.*not applied"):
        nightly(recipes)


def test_recipes_with_one_name_and_target_are_refused_before_any_work(tiny_model, recipes, home):
    for tp_size in (1, 2):
        write_recipe(recipes, tiny_model, tp_size=tp_size).rename(recipes / f"tp{tp_size}.yaml")
    with pytest.raises(StageError, match=r"(?s)2 failed.*tp1.yaml and tp2.yaml each build 'tiny'"):
        nightly(recipes)
    assert not (home / "store").exists()


def test_a_notice_that_cannot_be_sent_does_not_change_how_the_nightly_ends(recipes):
    (recipes / "broken.yaml").write_text("name: broken\n")
    with pytest.raises(StageError, match="`model` is required"):
        nightly(recipes, notify="slack-webhook/deleted")


def test_a_rollback_is_not_undone(tiny_model, recipes, tmp_path):
    adapter = write_adapter(tmp_path / "adapter", tiny_model, seed=1)
    write_recipe(recipes, tiny_model, adapters={"a": str(adapter)})
    first = nightly(recipes)["tiny.yaml"]
    write_adapter(adapter, tiny_model, seed=2)
    moved = f"ran lora, validate, publish; latest moved from {first['release']}"
    assert nightly(recipes)["tiny.yaml"]["detail"] == moved

    registry = Registry(open_store())
    second = registry.last("tiny")
    registry.rollback("tiny", "latest", second.id)
    assert nightly(recipes)["tiny.yaml"]["detail"] == f"latest held at {first['release']}"
    assert registry.current("tiny", "latest", second.target).id.startswith(first["release"])


def test_revoked_files_come_back_only_by_hand(tiny_model, recipes, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    first = run_build(recipe := write_recipe(recipes, model))
    first.context.registry.revoke("tiny", first.summary.release, "repeats itself")
    (model / "LICENSE").write_text("New terms")
    with pytest.raises(StageError, match="repeats itself"):
        nightly(recipes)

    run_build(recipe)
    (model / "LICENSE").write_text("Newer terms")
    assert nightly(recipes)["tiny.yaml"]["outcome"] == "rebuilt"
    (model / "LICENSE").write_text("New terms")
    assert nightly(recipes)["tiny.yaml"]["outcome"] == "moved"


def test_a_passing_fault_in_planning_is_retried(tiny_model, recipes, monkeypatch):
    faults = [InputError("for good"), TransientError("for now")]

    def plan_run(*_):
        raise faults.pop()

    write_recipe(recipes, tiny_model)
    monkeypatch.setattr("enginesmith.pipeline.start.plan_run", plan_run)
    with pytest.raises(StageError, match="for good"):
        nightly(recipes)


def test_deploying_again_keeps_what_is_not_given(prefect_environment):
    from prefect import get_client
    from prefect.blocks.notifications import CustomWebhookNotificationBlock as Webhook

    def deploy(*options):
        enginesmith("deploy", *options, env=prefect_environment)
        with get_client(sync_client=True) as client:
            found = client.read_deployment_by_name("rebuild-all/nightly")
        return found.parameters, [each.schedule.cron for each in found.schedules]

    refusal = enginesmith(
        "deploy", "--notify", "slack-webhook/a", env=prefect_environment, expect=2
    )
    assert "no block 'slack-webhook/a'" in refusal.stderr
    Webhook(name="a", url="http://127.0.0.1:9").save("a", overwrite=True)
    deploy("--cron", "0 5 1 1 *", "--notify", "custom-webhook/a", "--concurrency", "4")
    assert deploy("--gpu-pool", "h100", "--notify", "") == (
        {"use_pools": True, "concurrency": 4},
        ["0 5 1 1 *"],
    )
