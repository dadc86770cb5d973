"""Names the cause of a failure, from logs and from faults tried in the reference."""
