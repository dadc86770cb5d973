"""Where everything lies in a store. This is the stored format; docs/store.md draws it."""

NAMES = "releases/"
RECORDS = "cache/records/"
PRIVATE_PARTS = "cache/parts/"
SEALS = "cache/seals/"
LEASES = "leases/"
PINS = "pins/"
GC_LEASE = f"{LEASES}gc.json"


def catalog(name: str) -> str:
    return f"{NAMES}{name}/catalog.json"


def manifests(name: str) -> str:
    return f"{NAMES}{name}/manifests/"


def manifest(name: str, release_id: str) -> str:
    return f"{manifests(name)}{release_id}.json"


def revocation(name: str, release_id: str) -> str:
    return f"{NAMES}{name}/revocations/{release_id}.json"


def parts(name: str | None) -> str:
    """Holds the parts that readers of `name` may read or, for None, that no reader may."""
    return f"{NAMES}{name}/parts/" if name else PRIVATE_PARTS


def part_holding(key: str) -> str | None:
    """The prefix of the part that an object belongs to, if it belongs to one."""
    words = key.split("/")
    depth = 2 if key.startswith(PRIVATE_PARTS) else 3
    if key.startswith((PRIVATE_PARTS, NAMES)) and words[depth - 1 : depth] == ["parts"]:
        return "/".join(words[: depth + 1]) + "/" if len(words) > depth + 1 else None
    return None


def seal(prefix: str) -> str:
    return f"{SEALS}{prefix.rstrip('/')}.json"


def record(kind: str, key: str) -> str:
    return f"{RECORDS}{kind}/{key}.json"


def lease(kind: str, key: str) -> str:
    return f"{LEASES}{kind}/{key}.json"
