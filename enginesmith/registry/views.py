"""Releases as `list`, `show` and `gc` present them: a JSON document, and the same as text."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from enginesmith.machine import Target
from enginesmith.registry.catalog import Catalog, describe_target
from enginesmith.registry.compare import changes, describe, describe_briefly
from enginesmith.registry.garbage import Garbage
from enginesmith.registry.manifest import Manifest
from enginesmith.registry.references import short
from enginesmith.store.backend import Entry
from enginesmith.store.disk import show_size

Json = dict[str, Any]

_SECTIONS = (
    "sources",
    "recipe",
    "limits",
    "tokens",
    "adapters",
    "environment",
    "validation",
    "benchmark",
    "keys",
)
_COMPARED = {"target", "variant", "inputs", *_SECTIONS} - {"keys"}
_FLAGS = {"revoked": "REVOKED", "judged_wrong": "JUDGED WRONG"}


def releases_of(catalog: Catalog) -> list[Json]:
    """Newest first."""
    channels = catalog.channels_at()
    return [
        {
            "name": catalog.name,
            "release": release.id,
            **release.model_dump(mode="json", exclude={"id"}),
            "judged_wrong": _judged_wrong(catalog, release.id),
            "channels": channels.get(release.id, []),
        }
        for release in reversed(catalog.releases)
    ]


def history_of(catalog: Catalog) -> list[Json]:
    """Every move of every channel, oldest first."""
    moves = [
        (move, channel, pointer)
        for channel, pointers in catalog.channels.items()
        for pointer in pointers
        for move in pointer.history
    ]
    return [
        {
            "name": catalog.name,
            "channel": channel,
            "target": pointer.target.model_dump(),
            "variant": pointer.variant,
            **move.model_dump(mode="json"),
            "holds": pointer.held and move is pointer.history[-1],
        }
        for move, channel, pointer in sorted(moves, key=lambda found: found[0].at)
    ]


def provenance(catalog: Catalog, manifest: Manifest) -> Json:
    revoked = catalog.release(manifest.id).revoked
    return {
        "name": manifest.name,
        "release": manifest.id,
        "channels": catalog.channels_at().get(manifest.id, []),
        "revoked": revoked.model_dump(mode="json") if revoked else None,
        "judged_wrong": _judged_wrong(catalog, manifest.id),
        "size": manifest.size,
        **manifest.model_dump(mode="json", exclude={"parts"}),
        "files": {
            path: {"size": digest.size, "blake3": digest.blake3, "key": key}
            for path, (key, digest) in manifest.files().items()
        },
        "history": [move for move in history_of(catalog) if move["release"] == manifest.id],
    }


def comparison(old: Manifest, new: Manifest) -> Json:
    before, after = ({p: digest for p, (_, digest) in m.files().items()} for m in (old, new))
    details = [manifest.model_dump(mode="json", include=_COMPARED) for manifest in (old, new)]
    return {
        "old": f"{old.name}@{old.id}",
        "new": f"{new.name}@{new.id}",
        "differences": [describe(*change) for change in changes(details[0], details[1])],
        "summary": _summary(details[0], details[1]),
        "files": {
            "added": sorted(after.keys() - before.keys()),
            "removed": sorted(before.keys() - after.keys()),
            "changed": sorted(p for p in before.keys() & after.keys() if before[p] != after[p]),
        },
    }


def releases_text(releases: Sequence[Json]) -> Iterator[str]:
    rows = [
        [
            row["name"],
            short(row["release"]),
            _time(row["created_at"]),
            _target(row),
            str(row["tp_size"] or "?"),
            show_size(row["size"]),
            ", ".join(row["channels"] + [word for key, word in _FLAGS.items() if row[key]]),
        ]
        for row in releases
    ]
    return _table([["NAME", "RELEASE", "CREATED (UTC)", "TARGET", "TP", "SIZE", "CHANNELS"], *rows])


def history_text(moves: Sequence[Json]) -> Iterator[str]:
    rows = [
        [
            _time(move["at"]),
            f"{move['name']}@{move['channel']}",
            short(move["release"]),
            _target(move),
            move["by"],
            move["action"] + (" (holds off scheduled runs)" if move["holds"] else ""),
        ]
        for move in moves
    ]
    return _table([["WHEN (UTC)", "CHANNEL", "RELEASE", "TARGET", "BY", "HOW"], *rows])


def provenance_text(shown: Json) -> Iterator[str]:
    yield f"{shown['name']}@{shown['release']}"
    facts = [
        ["target", str(Target(**shown["target"]))],
        *([["variant", shown["variant"]]] if shown["variant"] else []),
        ["created", f"{_time(shown['created_at'])} UTC by {shown['created_by']}"],
        ["channels", ", ".join(shown["channels"]) or "none"],
        ["size", show_size(shown["size"])],
        *(["warning", warning] for warning in shown["warnings"]),
    ]
    if revoked := shown["revoked"]:
        facts.append(["REVOKED", f"{_time(revoked['at'])} by {revoked['by']}: {revoked['reason']}"])
    if wrong := shown["judged_wrong"]:
        facts.append(["JUDGED WRONG", f"{_time(wrong['at'])} by {wrong['by']}: {wrong['failure']}"])
    yield from _indented(_table(facts))
    for section in _SECTIONS:
        title = (
            f"{section}, when it was published" if wrong and section == "validation" else section
        )
        yield from _section(title, _table(list(_flattened(shown[section] or {}))))
    yield from _section("stages", _timings(shown["timings"]))
    files = [[path, show_size(file["size"])] for path, file in sorted(shown["files"].items())]
    yield from _section("files", _table(files))
    yield from _section("history", history_text(shown["history"]) if shown["history"] else ())


def comparison_text(compared: Json) -> Iterator[str]:
    yield f"{compared['old']} ->"
    yield compared["new"]
    files = [[how, path] for how, paths in compared["files"].items() for path in paths]
    yield from _section("differences", compared["summary"] or ["none"])
    yield from _section("files", _table(files or [["the same"]]))


def garbage_items(garbage: Garbage) -> list[Json]:
    """What gc removes, item by item: the releases, the parts by size, and the cache records."""
    releases = [
        _item("release", release, [entry])
        for release, (_, entry) in zip(
            garbage.releases, sorted(garbage.manifests.items()), strict=True
        )
    ]
    parts: list[Json] = []
    for prefix, entries in garbage.parts.items():
        folder, name = prefix.split("/")[:2]
        what = f"{garbage.kinds.get(prefix, 'unused')} files"
        what += f" of {name}" if folder == "releases" else ""
        largest = max(entries, key=lambda entry: entry.size).key.removeprefix(prefix)
        more = f" and {len(entries) - 1} more" if len(entries) > 1 else ""
        parts.append(_item(what, largest + more, entries) | {"prefix": prefix})
    by_kind: dict[str, list[Entry]] = {}
    for key, entry in sorted(garbage.records.items()):
        by_kind.setdefault(key.split("/")[-2], []).append(entry)
    records = [_item("cache records", f"{len(e)} of kind {kind}", e) for kind, e in by_kind.items()]
    return [*releases, *sorted(parts, key=lambda part: -part["bytes"]), *records]


def garbage_text(items: Sequence[Json]) -> Iterator[str]:
    rows = [[i["what"], show_size(i["bytes"]), _time(i["written_at"]), i["which"]] for i in items]
    return _table([["WHAT", "SIZE", "WRITTEN (UTC)", "WHICH"], *rows] if rows else [])


def _item(what: str, which: str, entries: Sequence[Entry]) -> Json:
    written = datetime.fromtimestamp(max(entry.modified for entry in entries), UTC)
    size = sum(entry.size for entry in entries)
    return {"what": what, "which": which, "bytes": size, "written_at": written.isoformat()}


def _target(row: Json) -> str:
    return describe_target(Target(**row["target"]), row["variant"])


def _judged_wrong(catalog: Catalog, release_id: str) -> Json | None:
    verdict = catalog.failure(release_id)
    return verdict.model_dump(mode="json") if verdict else None


def _summary(old: Json, new: Json) -> list[str]:
    """The differences that a person would ask about, without the many that follow from them."""
    lines = []
    for name in sorted(old["adapters"].keys() | new["adapters"].keys()):
        if name not in old["adapters"] or name not in new["adapters"]:
            lines.append(f"adapter {name} {'added' if name in new['adapters'] else 'removed'}")
        elif old["adapters"][name] != new["adapters"][name]:
            lines.append(f"adapter {name} changed")
    mentioned = old["adapters"].keys() ^ new["adapters"].keys()
    # The inputs of these stages would all be listed between an engine and its twin without one.
    unshared = (old["inputs"].keys() ^ new["inputs"].keys()) & {"convert", "build", "package"}
    lines += [f"stage {s} {'added' if s in new['inputs'] else 'removed'}" for s in sorted(unshared)]
    in_validation = 0
    for path, before, after in changes(old, new):
        if path[0] == "validation" and path[-1] != "verdict":
            in_validation += 1
        elif path[0] == "inputs" and path[1] in unshared:
            continue
        elif not (path[0] == "adapters" or _is_of_adapter(path, mentioned)):
            lines.append(describe_briefly(path, before, after) or "")
    if in_validation:
        lines.append(f"validation differs in {in_validation} details, which --json lists")
    return list(filter(None, lines))


def _is_of_adapter(path: tuple[str, ...], names: set[str]) -> bool:
    joined = f"/{'/'.join(path)}/"
    return any(f"/{under}/{name}/" in joined for name in names for under in ("adapters", "lora"))


def _timings(timings: Mapping[str, Json]) -> Iterator[str]:
    figures = {
        stage: [float(timing.get(kind) or 0) for kind in ("wall_seconds", "gpu_seconds")]
        for stage, timing in timings.items()
    }
    if figures:
        figures["total"] = [sum(column) for column in zip(*figures.values(), strict=True)]
        rows = [[stage, *(f"{s:.1f}" for s in seconds)] for stage, seconds in figures.items()]
        yield from _table([["STAGE", "WALL SECONDS", "GPU SECONDS"], *rows])


def _flattened(document: Mapping[str, Any], path: str = "") -> Iterator[list[str]]:
    for key, value in document.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{path}{key}.")
        elif key == "levels":
            for number, level in enumerate(value, start=1):
                yield from _flattened({**level, "rounds": None}, f"{path}{key}.{number}.")
        elif value not in (None, []):
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            yield [path + key, text]


def _section(title: str, lines: Iterable[str]) -> Iterator[str]:
    if body := list(_indented(lines)):
        yield from ("", title, *body)


def _indented(lines: Iterable[str]) -> Iterator[str]:
    return (f"  {line}" for line in lines)


def _table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _time(stamp: str) -> str:
    return stamp[:16].replace("T", " ")
