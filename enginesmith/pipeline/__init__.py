"""From a recipe to a release, as plain functions. The flows only order and place them."""
