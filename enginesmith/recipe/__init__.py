"""Recipes: what to build, as people write it."""

from enginesmith.recipe.loading import load_recipe, parse_recipe
from enginesmith.recipe.schema import Recipe

__all__ = ["Recipe", "load_recipe", "parse_recipe"]
