"""`enginesmith tune`."""

import shlex
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from enginesmith.cli.build import RemoteOption
from enginesmith.cli.output import JsonOption, RecipeArgument, StoreOption, print_json, stdout
from enginesmith.errors import InputError
from enginesmith.fleet.connection import configure_prefect
from enginesmith.redaction import printable

if TYPE_CHECKING:
    from enginesmith.recipe import Recipe
    from enginesmith.store import Store
    from enginesmith.tuning.result import Tuning

app = typer.Typer()

_DEPLOYMENT = "tune-recipe/default"


@app.command()
def tune(
    recipe: RecipeArgument,
    variant: Annotated[
        str | None, typer.Option(help="The variant to tune. Default: choose among the variants.")
    ] = None,
    budget: Annotated[
        int, typer.Option(min=1, help="The most candidates to build, counting the recipe itself.")
    ] = 6,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The folder for the best recipe and the page.")
    ] = Path("tuned"),
    remote: RemoteOption = False,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Build, gate and measure a few forms of a recipe, and write the best. Nothing is published."""
    from enginesmith.files import write_atomically
    from enginesmith.pipeline.planning import load_checked
    from enginesmith.recipe.loading import read_recipe_file
    from enginesmith.store import open_store
    from enginesmith.tuning import views
    from enginesmith.tuning.winner import winning_recipe

    opened, data = open_store(store), read_recipe_file(recipe)
    recipes = load_checked(recipe, opened, variant)
    winner, page = (output.absolute() / f"{recipe.stem}{end}" for end in (".yaml", ".html"))
    if winner.resolve() == recipe.resolve():
        raise InputError(f"The best recipe would replace {recipe}. Name another --output folder.")
    if output.exists() and not output.is_dir():
        raise InputError(f"{output} is a file. --output names a folder.")
    with opened.pins(), redirect_stdout(sys.stderr):  # a library's print must not spoil the JSON
        tuning = (_on_fleet if remote else _here)(recipes, opened, budget)
    if tuning.candidates:
        output.mkdir(parents=True, exist_ok=True)
        write_atomically(page, views.page(tuning).encode(errors="replace"))
        document, lines = views.document(tuning), [views.table(tuning), f"page: {page}"]
        if tuning.best:
            write_atomically(winner, winning_recipe(tuning, data, recipe, output).encode())
            document["best"]["recipe"] = winner
            command = ["enginesmith", "build", str(output / winner.name)]
            command += ["--remote"] * remote + (["--store", opened.location] if store else [])
            lines += [f"recipe: {winner}", f"To publish it: {shlex.join(command)}"]
        if as_json:
            print_json(
                document | {"page": page, "error": tuning.failure and tuning.failure.message}
            )
        else:
            stdout.print(printable("\n".join(lines)))
    if tuning.failure:
        raise tuning.failure.error()


def _here(recipes: list["Recipe"], store: "Store", budget: int) -> "Tuning":
    from enginesmith.cli.local import build_in_turn
    from enginesmith.pipeline.context import Options
    from enginesmith.tuning import search

    return search.tune(recipes, store, Options(), budget, lambda each: build_in_turn(each, store))


def _on_fleet(recipes: list["Recipe"], store: "Store", budget: int) -> "Tuning":
    configure_prefect()
    from enginesmith.fleet.submit import check_deployed, recipe_parameters, run_and_follow
    from enginesmith.tuning.result import Tuning

    check_deployed(_DEPLOYMENT)
    parameters = recipe_parameters(recipes, store) | {"budget": budget}
    return Tuning.model_validate(run_and_follow(_DEPLOYMENT, parameters, store))
