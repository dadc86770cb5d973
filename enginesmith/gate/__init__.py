"""The gate: record what each runtime answers, judge it, and name the cause of a failure."""
