"""From a recipe to a release, without Prefect: the plan, its stages, and a run of them."""
