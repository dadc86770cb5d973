"""Sends one round of streamed requests, and writes when each was sent and answered.

It is run as `python client.py JOB RESULTS`, in a process of its own, so that it shares no
interpreter lock with the endpoint that it times.
"""

import asyncio
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import aiohttp

Json = dict[str, Any]

_HEADERS = {"Content-Type": "application/json"}


class RequestFailed(Exception):
    """The server refused a request, or did not answer it in full."""


async def send_round(job: Json) -> list[Json]:
    """Send the job's `bodies`, `concurrency` at a time or at its `arrivals`, in seconds."""
    url, timings = f"{job['url']}/completions", []
    requests = [(json.dumps(body).encode(), body["max_tokens"]) for body in job["bodies"]]

    async def in_turn(waiting: Iterator[tuple[bytes, int]], delay: float = 0) -> None:
        await asyncio.sleep(delay)
        for data, tokens in waiting:
            timings.append(await _send(session, url, data, tokens))

    connector, no_timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
    async with aiohttp.ClientSession(connector=connector, timeout=no_timeout) as session:
        async with session.get(f"{job['url']}/models") as response:  # warms this client up
            await response.read()
        if job["concurrency"]:
            shared = iter(requests)
            senders = [in_turn(shared) for _ in range(job["concurrency"])]
        else:
            arrivals = zip(requests, job["arrivals"], strict=True)
            senders = [in_turn(iter([request]), delay) for request, delay in arrivals]
        await asyncio.gather(*senders)
    return timings


async def _send(session: aiohttp.ClientSession, url: str, data: bytes, tokens: int) -> Json:
    sent, arrived, answered = time.perf_counter(), [], 0
    async with session.post(url, data=data, headers=_HEADERS) as response:
        if not response.ok:
            raise RequestFailed(f"status {response.status}, {await response.text()}")
        async for line in response.content:
            now = time.perf_counter()
            if not line.startswith(b"data: {"):
                continue
            event = json.loads(line.removeprefix(b"data: "))
            if "error" in event:
                raise RequestFailed(event["error"]["message"])
            if event["choices"]:
                arrived.append(now)
            if event.get("usage"):
                answered = event["usage"]["completion_tokens"]
    if answered != tokens:
        raise RequestFailed(f"it got {answered} tokens, not {tokens}.")
    times = {"sent": sent, "first": arrived[0], "last": arrived[-1]}
    return {**times, "pieces": len(arrived), "tokens": tokens}


def main(job_file: str, results_file: str) -> None:
    """Run a job. The last line of output says why it failed."""
    try:
        timings = asyncio.run(send_round(json.loads(Path(job_file).read_bytes())))
    except (RequestFailed, aiohttp.ClientError) as error:
        sys.exit(f"A request failed: {' '.join(str(error).split())}")
    Path(results_file).write_text(json.dumps(timings), encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
