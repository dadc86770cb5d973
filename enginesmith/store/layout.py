"""Where everything lies in a store. This is the stored format; docs/store.md draws it."""

import re

MARK = "enginesmith-store.json"
NAMES = "releases/"
RECORDS = "cache/records/"
PRIVATE_PARTS = "cache/parts/"
SEALS = "cache/seals/"
LEASES = "leases/"
PINS = "pins/"
GC_LEASE = f"{LEASES}gc.json"

_WORD, _DIGEST = "[A-Za-z0-9][A-Za-z0-9._-]*", "[0-9a-f]{64}"
_OF_A_RELEASE = "manifests|revocations|signatures"
_DOCUMENT = re.compile(
    rf"(?:{NAMES}[a-z0-9][a-z0-9._-]{{0,99}}/(?:catalog|(?:{_OF_A_RELEASE})/{_DIGEST})"
    rf"|(?:{RECORDS}|{LEASES}){_WORD}/{_WORD}|{LEASES}gc|{PINS}[0-9a-f]{{32}})\.json"
)
_OUR_PART = re.compile(rf".*/(?:{_DIGEST}|streamed-[0-9a-f]{{32}})/")


def is_document(key: str) -> bool:
    """Whether the key has the form of a catalog, a release's document, a record, lease or pin."""
    return bool(_DOCUMENT.fullmatch(key))


def is_our_part(prefix: str) -> bool:
    """Whether a part's folder is named as enginesmith names them."""
    return bool(_OUR_PART.fullmatch(prefix))


def catalog(name: str) -> str:
    return f"{NAMES}{name}/catalog.json"


def catalog_copy(name: str) -> str:
    return f"{NAMES}{name}/catalog.copy.json"


def manifests(name: str) -> str:
    return f"{NAMES}{name}/manifests/"


def manifest(name: str, release_id: str) -> str:
    return f"{manifests(name)}{release_id}.json"


def revocations(name: str) -> str:
    return f"{NAMES}{name}/revocations/"


def revocation(name: str, release_id: str) -> str:
    return f"{revocations(name)}{release_id}.json"


def signatures(name: str, release_id: str) -> str:
    return f"{NAMES}{name}/signatures/{release_id}.json"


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


def pin(token: str) -> str:
    return f"{PINS}{token}.json"
