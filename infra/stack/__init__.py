"""A whole fleet as local processes on loopback: `python -m infra.stack up` and `down`."""
