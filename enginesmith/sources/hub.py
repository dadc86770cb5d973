"""Sources on the Hugging Face Hub, pinned to a commit."""

import contextlib
import logging
import re
import shutil
import time
from collections.abc import Callable, Iterator
from email.utils import mktime_tz, parsedate_tz
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]
from tenacity import RetryCallState, Retrying, retry_if_exception, stop_after_attempt

from enginesmith.errors import InputError, IntegrityError, TransientError
from enginesmith.files import write_atomically
from enginesmith.hashing import key_of
from enginesmith.settings import load_settings
from enginesmith.sources.digests import sha256_of
from enginesmith.sources.origin import Entry, Listing, Origin
from enginesmith.sources.selection import CONFIG

log = logging.getLogger(__name__)
T = TypeVar("T")

_COMMIT = re.compile(r"[0-9a-f]{40}")
_SHA256 = re.compile(r"[0-9a-f]{64}")
_ATTEMPTS = 4
_TIMEOUT_SECONDS = 30
_LONGEST_WAIT_SECONDS = 600  # the Hub counts requests in windows of five minutes
# The Xet client reports failed transfers as RuntimeError.
_FAILURES = (OSError, ValueError, RuntimeError, errors.HTTPError)  # type: ignore[attr-defined]
_TOKEN_HINT = "set HF_TOKEN (on a fleet, the Secret block hf-token)"


class HubOrigin(Origin):
    """A Hub repository. Its listing is remembered for each commit, and serves when offline."""

    def listing(self) -> Listing:
        revision = self.reference.revision or "main"
        if hub.constants.is_offline_mode():
            log.warning("Offline: using the last known state of %s", self.reference)
            return self._remembered(revision) or self._cached_snapshot(revision)
        if _COMMIT.fullmatch(revision) and (listing := self._remembered(revision)):
            return listing
        listing = self._ask(lambda: self._list(revision))
        for known_as in (revision, listing.revision):
            write_atomically(self._memo(known_as), listing.model_dump_json().encode())
        return listing

    def file(self, path: str, entry: Entry) -> Path:
        repo, revision = self.reference.location, self.reference.revision
        cached = hub.try_to_load_from_cache(repo, path, revision=revision)
        if isinstance(cached, str) and _matches(Path(cached), entry):
            return Path(cached)

        def download(destination: Path) -> None:
            # Not into the Hub's own cache, which nothing would keep within bounds.
            staging = destination.parent / ".download"
            file = self._ask(
                lambda: hub.hf_hub_download(repo, path, revision=revision, local_dir=staging)
            )
            Path(file).rename(destination)
            shutil.rmtree(staging)
            if not _matches(destination, entry):
                raise IntegrityError(f"{repo}/{path} arrived damaged. Run again.")

        return self.download_once(path, entry, download)

    def sha256(self, path: str, entry: Entry, *, read: bool) -> str:
        # Only small files, kept in git itself, are listed without one.
        return entry.sha256 or sha256_of(self.file(path, entry))

    def _list(self, revision: str) -> Listing:
        api, repo = hub.HfApi(), self.reference.location
        info = api.model_info(repo, revision=revision, timeout=_TIMEOUT_SECONDS)
        if listing := self._remembered(info.sha):
            return listing
        files = {}
        for prefix in self.folders:
            for item in _list_folder(repo, info.sha, prefix):
                sha256 = (item.get("lfs") or {}).get("oid")
                stamp = sha256 or item["oid"]
                files[item["path"]] = Entry(size=item["size"], stamp=stamp, sha256=sha256)
        license_ = getattr(info.card_data, "license", None)
        listing = Listing(files=files, revision=info.sha, license=license_ and str(license_))
        if _is_masked(listing):
            raise self._gated()
        return listing

    def _memo(self, revision: str | None) -> Path:
        name = [hub.constants.ENDPOINT, str(self.reference), revision]
        return load_settings().home / "hub" / key_of(name)

    def _remembered(self, revision: str | None) -> Listing | None:
        with contextlib.suppress(OSError, ValueError):
            listing = Listing.model_validate_json(self._memo(revision).read_bytes())
            return None if _is_masked(listing) else listing
        return None

    def _cached_snapshot(self, revision: str) -> Listing:
        config = self.folders[-1] + CONFIG[self.reference.kind]
        found = hub.try_to_load_from_cache(self.reference.location, config, revision=revision)
        if not isinstance(found, str):
            raise self._explain(errors.OfflineModeIsEnabled())
        root = Path(found.removesuffix(config))
        files = {}
        for prefix in self.folders:
            for file in filter(Path.is_file, (root / prefix).iterdir()):
                files[prefix + file.name] = Entry(
                    size=file.stat().st_size, stamp=file.resolve().name
                )
        return Listing(files=files, revision=root.name)

    def _ask(self, request: Callable[[], T]) -> T:
        """Make a request, repeating it after a failure that may pass."""

        def may_pass(error: BaseException) -> bool:
            return (
                isinstance(error, _FAILURES)
                and isinstance(self._explain(error), TransientError)
                and _requested_wait(error) <= _LONGEST_WAIT_SECONDS
            )

        attempts = Retrying(
            retry=retry_if_exception(may_pass),
            stop=stop_after_attempt(_ATTEMPTS),
            wait=_wait,
            before_sleep=lambda state: log.warning(
                "The Hub is busy or out of reach; asking again in %.0f s", state.upcoming_sleep
            ),
            reraise=True,
        )
        try:
            return attempts(request)
        except _FAILURES as error:
            raise self._explain(error) from None

    def _gated(self) -> InputError:
        repo = self.reference.location
        then = (
            "with the account of the token in use, and let that token read gated repositories"
            if hub.get_token()
            else f"then {_TOKEN_HINT}"
        )
        return InputError(
            f"{repo} is gated. Accept its terms at https://huggingface.co/{repo}, {then}."
        )

    def _explain(self, error: BaseException) -> BaseException:
        source, repo = self.reference, self.reference.location
        if isinstance(error, errors.LocalEntryNotFoundError):
            error = error.__cause__ or error
        status = getattr(getattr(error, "response", None), "status_code", None)
        if isinstance(error, errors.OfflineModeIsEnabled) or hub.constants.is_offline_mode():
            return InputError(
                f"'{source}' is not a folder and has not been downloaded, and the Hub is switched "
                "to offline. Unset HF_HUB_OFFLINE, or give a folder that holds it."
            )
        if isinstance(error, errors.GatedRepoError):
            return self._gated()
        if isinstance(error, errors.RevisionNotFoundError):
            return InputError(f"{repo} has no revision '{source.revision}'. Check `revision`.")
        if isinstance(error, errors.HFValidationError) or status in (400, 401, 403, 404):
            at = f" at revision '{source.revision}'" if source.revision else ""
            return InputError(
                f"The {source.kind} '{source}' is not a folder, and was not found on the Hub{at}. "
                f"Check the spelling. If it is private or gated, {_TOKEN_HINT}."
            )
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
            return error  # such as a full disk
        if status == 429:
            wait = f"{seconds:,.0f} s" if (seconds := _requested_wait(error)) else "five minutes"
            return TransientError(
                f"The Hub refused {repo}, because this address or account is over its rate limit. "
                f"Run again in {wait}. For a higher limit, {_TOKEN_HINT}."
            )
        if isinstance(error, RuntimeError) or "xet" in type(error).__name__.lower():
            return TransientError(
                f"Downloading {repo} from the Hub's Xet storage failed: {error}. If a firewall "
                "blocks that storage, set HF_HUB_DISABLE_XET=1 to download over plain HTTP."
            )
        return TransientError(
            f"Cannot reach the Hub at {hub.constants.ENDPOINT} for {repo}: {error}. Check the "
            "network and HF_ENDPOINT, give a folder, or set HF_HUB_OFFLINE=1 to use what has "
            "been downloaded."
        )


def _list_folder(repo: str, commit: str | None, prefix: str) -> Iterator[dict[str, Any]]:
    """The files of one folder. The client's own `list_repo_tree` takes no timeout."""
    folder = quote(prefix.rstrip("/"), safe="")
    url = f"{hub.constants.ENDPOINT}/api/models/{repo}/tree/{commit}/{folder}".rstrip("/")
    while url:
        page = hub.get_session().get(url, headers=build_hf_headers(), timeout=_TIMEOUT_SECONDS)
        hf_raise_for_status(page)
        yield from (item for item in page.json() if item["type"] == "file")
        url = page.links.get("next", {}).get("url", "")


def _is_masked(listing: Listing) -> bool:
    """To someone who may not read a gated repository, the Hub lists asterisks for each hash."""
    hashes = [entry.sha256 for entry in listing.files.values() if entry.sha256]
    return not all(map(_SHA256.fullmatch, hashes))


def _wait(state: RetryCallState) -> float:
    error = state.outcome.exception() if state.outcome else None
    return max(2.0 ** (state.attempt_number - 2), _requested_wait(error))


def _requested_wait(error: BaseException | None) -> float:
    """The seconds that a refusal asks for, in its Retry-After or RateLimit header; else 0."""
    if isinstance(error, errors.LocalEntryNotFoundError):
        error = error.__cause__
    if not isinstance(error, errors.HfHubHTTPError):
        return 0
    after = error.response.headers.get("Retry-After", "")
    if after.isdecimal():
        return int(after)
    if date := parsedate_tz(after):
        return max(0, mktime_tz(date) - time.time())
    reset = re.search(r"\bt=(\d+)", error.response.headers.get("RateLimit", ""))
    return int(reset[1]) if reset and error.response.status_code == 429 else 0


def _matches(file: Path, entry: Entry) -> bool:
    return file.stat().st_size == entry.size and (
        entry.sha256 is None or sha256_of(file) == entry.sha256
    )
