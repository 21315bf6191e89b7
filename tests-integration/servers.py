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

VLLM = Path(sys.executable).with_name("vllm")


@contextmanager
def served(model, flags, log, env, vllm=(VLLM,)):
    """An HTTP client of the server, once that is healthy. Its output goes to the file `log`."""
    # Bound but not listening, the port is given to no other test while the server is importing.
    spare = socket.socket()
    spare.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    spare.bind(("127.0.0.1", 0))
    port = str(spare.getsockname()[1])
    command = [*vllm, "serve", model, "--host", "127.0.0.1", "--port", port, *flags]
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
        spare.close()
        if server.poll() is None:
            os.killpg(server.pid, signal.SIGTERM)
        server.wait()
