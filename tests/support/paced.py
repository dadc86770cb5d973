"""An OpenAI-compatible server on loopback whose delays are known, to check what clients time."""

import asyncio
import json
import socket
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field

from aiohttp import web


@dataclass
class PacedServer:
    """Sends a first token after `first_seconds`, and then one every `token_seconds`."""

    first_seconds: float
    token_seconds: float
    fault: str | None = None
    url: str = ""
    bodies: list = field(default_factory=list)
    in_flight: int = 0
    most_in_flight: int = 0

    async def complete(self, request):
        body, clock = await request.json(), asyncio.get_running_loop().time
        self.bodies.append(body)
        if self.fault == "refuses":
            return web.json_response({"error": {"message": "no room"}}, status=400)
        started, tokens = clock(), body["max_tokens"] - (self.fault == "stops early")
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)  # a client that times the headers would be wrong

        async def send(**event):
            event["object"] = "text_completion"
            await response.write(f"data: {json.dumps(event)}\n\n".encode())

        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        for index in range(tokens):
            await asyncio.sleep(started + self.first_seconds + index * self.token_seconds - clock())
            await send(choices=[{"index": 0, "text": " a"}])
        self.in_flight -= 1
        if self.fault == "breaks off":
            await send(error={"message": "the engine died"})
        await send(choices=[], usage={"prompt_tokens": 1, "completion_tokens": tokens})
        await response.write(b"data: [DONE]\n\n")
        return response

    @contextmanager
    def running(self):
        """Serve from a thread until the block ends."""
        app, loop = web.Application(), asyncio.new_event_loop()
        app.router.add_post("/v1/completions", self.complete)
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
        listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        loop.run_until_complete(runner.setup())
        loop.run_until_complete(web.SockSite(runner, listener).start())
        thread = threading.Thread(target=loop.run_forever)
        thread.start()
        try:
            yield self
        finally:
            asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.close()
