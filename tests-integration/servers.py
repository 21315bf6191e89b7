"""`vllm serve` in a child process."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import httpx


@contextmanager
def served(model, flags, log, env):
    """An HTTP client of the server, once that is healthy. Its output goes to the file `log`."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = str(spare.getsockname()[1])
    vllm = Path(sys.executable).with_name("vllm")
    command = [vllm, "serve", model, "--host", "127.0.0.1", "--port", port, *flags]
    with log.open("w") as file:
        server = subprocess.Popen(
            command, env=env, stdout=file, stderr=file, start_new_session=True
        )
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300, trust_env=False) as web:
            while True:
                assert server.poll() is None, log.read_text()[-8000:]
                try:
                    web.get("/health").raise_for_status()
                    break
                except httpx.TransportError:
                    time.sleep(0.5)
            yield web
    finally:
        if server.poll() is None:
            os.killpg(server.pid, signal.SIGTERM)
        server.wait()
