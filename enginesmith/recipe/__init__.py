"""Recipes: what to build, as people write it."""

from enginesmith.recipe.loading import load_recipe, load_variants, parse_recipe, parse_variants
from enginesmith.recipe.schema import Recipe

__all__ = ["Recipe", "load_recipe", "load_variants", "parse_recipe", "parse_variants"]
