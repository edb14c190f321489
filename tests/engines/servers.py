"""Real servers for the `openai` engine, on loopback."""

import contextlib
import os
import subprocess

import psutil

from mm_conformance.engines.openai import server
from mm_conformance.engines.openai.client import Client
from mm_conformance.engines.ports import LOOPBACK, free_port
from testbed.components import VLLM_IN_ONE_PROCESS, VLLM_VARIABLES, interpreter
from testbed.fakes.project import wait_until

KEY = "sk-not-for-any-output-0123456789"
VLLM_ENV = VLLM_VARIABLES | VLLM_IN_ONE_PROCESS | {"VLLM_API_KEY": KEY}


def vllm_command(model, *flags):
    return [
        # The CPU build has another distribution name, which `vllm serve` trips over.
        *(interpreter("vllm"), "-m", "vllm.entrypoints.openai.api_server", "--model", str(model)),
        *("--host", LOOPBACK, "--port", "{port}", "--enforce-eager"),
        *("--distributed-executor-backend", "uni", "--trust-request-mm-kwargs", *flags),
    ]


@contextlib.contextmanager
def serving(command, log, env):
    """Gives the server's base URL."""
    port = free_port()
    url = f"http://{LOOPBACK}:{port}/v1"
    words = [word.replace("{port}", str(port)) for word in command]
    with log.open("w") as file:
        process = subprocess.Popen(words, env=os.environ | env, stdout=file, stderr=file)
    try:
        wait_until(lambda: process.poll() is not None or server._is_serving(Client(url)), 900)
        assert process.poll() is None, log.read_text()[-3000:]
        yield url
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                each.kill()
        process.wait()
