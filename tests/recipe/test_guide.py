"""The guide's recipe plans, and its tables are those of the code."""

import re
from pathlib import Path

from enginesmith.gpus import GPUS
from enginesmith.pipeline.planning import make_plan
from enginesmith.recipe import load_recipe
from enginesmith.serving.parameters import LEFT_OUT, TRANSLATED, TritonParameters
from enginesmith.store import open_store

GUIDE = (Path(__file__).parents[2] / "docs" / "guides" / "from-a-shell-script.md").read_text()


def rows(heading):
    """The cells of the table that has this heading."""
    table = GUIDE.partition(f"{heading}\n|---|---|\n")[2].partition("\n\n")[0]
    return [line.strip("| ").split(" | ") for line in table.splitlines()]


def names(cell):
    return re.findall(r"`([\w-]+)`", cell)


def test_the_table_of_gpus_is_true():
    listed = {
        name: (round(float(capability) * 10), float(memory))
        for capability, cell in rows("Names, with their memory in GiB |")
        for name, memory in re.findall(r"`(\S+)` \((\S+)\)", cell)
    }
    assert listed == {name: (kind.sm, kind.memory_gib) for name, kind in GPUS.items()}


def test_the_tables_of_tritons_names_are_true():
    translated = rows("| Triton's name | The recipe's |")
    assert {n: ours.strip("`") for theirs, ours in translated for n in names(theirs)} == TRANSLATED
    reasons = {n: why.lower() for theirs, why in rows("| Why |") for n in names(theirs)}
    assert reasons == {name: why.lower() for name, why in LEFT_OUT.items()}
    kept = GUIDE.partition("as they are given:\n\n")[2].partition("\n\n")[0]
    assert set(names(kept)) == {"exclude_input_in_output", *TritonParameters.model_fields}


def test_the_recipe_plans_with_a_note_on_each_thing_that_was_not_taken(tmp_path, home):
    model = Path(__file__).parents[1] / "fixtures" / "models" / "llama-gqa"
    (tmp_path / "Llama-3.1-8B-Instruct").symlink_to(model)
    (tmp_path / "recipe.yaml").write_text(GUIDE.partition("```yaml\n")[2].partition("```")[0])
    plan = make_plan(load_recipe(tmp_path / "recipe.yaml"), open_store(None))
    assert (plan.model.engine.limits.max_seq_len, plan.serving["kv_cache_fraction"]) == (3072, 0.8)
    noted = {warning.split()[1] for warning in plan.warnings}
    assert noted >= {"checkpoint_dir", "output_dir", "max_output_len", "engine_dir"}
