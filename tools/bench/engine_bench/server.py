"""An engine behind `vllm serve`, loaded with streamed completions on the loopback interface."""

import asyncio
import json
import socket
import subprocess
import time
from typing import Any

import aiohttp

from engine_bench.cases import Case
from engine_bench.load import requests
from engine_bench.sessions import PATIENCE, Session


def flags(options: dict[str, Any]) -> list[str]:
    """The command line that says what these arguments of vllm.LLM say."""
    words = []
    for name, value in options.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            words += [f"--{flag}", value if isinstance(value, str) else json.dumps(value)]
    return words


class ServerSession(Session):
    """Each `advance` sends a batch of new requests, so it includes their prefill."""

    def _launch(self) -> subprocess.Popen[bytes]:
        with socket.create_server(("127.0.0.1", 0)) as free:
            host, port = free.getsockname()
        self.url = f"http://{host}:{port}"
        options = self.side.options(self.engine) | {"host": host, "port": port}
        model = options.pop("model")
        return self._spawn(["-m", "vllm.entrypoints.cli.main", "serve", model, *flags(options)])

    def _wait_until_ready(self) -> None:
        deadline = time.monotonic() + PATIENCE
        while b"Application startup complete" not in self.log.read_bytes():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise self._failure("did not start serving")
            time.sleep(0.5)

    def probe(self, method: str) -> Any:
        (answer,) = self._post("/collective_rpc", [{"method": method}])
        return json.loads(answer)["results"][0]

    def fill(self, case: Case, seed: int) -> None:
        self.case, self.source = case, requests(case, seed)

    def advance(self, steps: int) -> int:
        body = {
            **self.case.sampling,
            "max_tokens": steps,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        bodies = [body | {"prompt": next(self.source)[0]} for _ in range(self.case.batch)]
        for stream in self._post("/v1/completions", bodies):
            *_, usage, _done = stream.strip().split(b"\n\n")
            last = json.loads(usage.removeprefix(b"data: "))
            if (last.get("usage") or {}).get("completion_tokens") != steps:
                raise self._failure(f"ended a stream of {steps} tokens with {last}")
        return steps * self.case.batch

    def drain(self) -> None:
        """Every request has already ended."""

    def _post(self, path: str, bodies: list[dict[str, Any]]) -> list[bytes]:
        async def post(client: aiohttp.ClientSession, body: dict[str, Any]) -> bytes:
            async with client.post(path, json=body, raise_for_status=True) as response:
                return await response.read()

        async def post_all() -> list[bytes]:
            unlimited = aiohttp.TCPConnector(limit=0)
            async with aiohttp.ClientSession(self.url, connector=unlimited) as client:
                return await asyncio.gather(*(post(client, body) for body in bodies))

        try:
            return asyncio.run(post_all())
        except (aiohttp.ClientError, TimeoutError) as error:
            raise self._failure(f"failed on {path} ({error!r})") from None
