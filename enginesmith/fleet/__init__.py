"""Running on Prefect work pools: where each step goes, and how it is handed over."""
