"""`vllm serve` over several NPUs: on one machine, and on two that meet at the loopback address."""

import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from adapters import adapter, base
from engines import PINNED, assert_greedy, checkpoint, prompts, reference
from quantisers import PROJECTIONS, modelslim
from servers import served
from test_launch_commands import INT8_ERROR, QWEN3_DENSE, VARIABLES

import ascend_sim

QUICK = PINNED | {
    "VLLM_WORKER_MULTIPROC_METHOD": "fork",  # Then workers need not import vLLM again.
    "RES_OPTIONS": "attempts:0",  # torch would ask DNS for the name of the loopback address.
    "OMP_NUM_THREADS": "1",
}
SMALL = """
    --served-model-name base --skip-tokenizer-init --max-model-len 256 --max-num-seqs 2
    --kv-cache-memory-bytes 8M --enable-lora --max-lora-rank 8
"""
TWO_NODES = """
    --compilation-config '{"mode": 0}' --enable-sleep-mode --lora-target-modules q_proj o_proj
    --enable-expert-parallel --data-parallel-size 2 --data-parallel-size-local 1
    --data-parallel-address 127.0.0.1 --data-parallel-rpc-port
"""


def complete(web, name, prompt, count=5, rank=None):
    ask = {"model": name, "prompt": prompt, "max_tokens": count, "temperature": 0}
    ask |= {"ignore_eos": True, "return_token_ids": True}
    headers = {} if rank is None else {"X-data-parallel-rank": str(rank)}
    return web.post("/v1/completions", json=ask, headers=headers)


def tokens(response):
    return response.raise_for_status().json()["choices"][0]["token_ids"]


def is_alive(process):
    """In a container with no init process, orphans that have ended stay listed."""
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def assert_both_answer(web, name, judge):
    batch = prompts(3, 21, seed=1)
    for ranks in ([0], [1], [0, 1]):  # An idle node must still serve its experts.
        with ThreadPoolExecutor() as pool:
            asked = [pool.submit(complete, web, name, batch[r], 3 + 2 * r, r) for r in ranks]
        assert_greedy(judge, [batch[r] for r in ranks], [tokens(a.result()) for a in asked])


def test_the_dense_launch_command_on_four_npus_answers_and_ends_when_a_worker_is_killed(tmp_path):
    source = checkpoint(tmp_path / "source", "qwen3", head_dim=64, max_position_embeddings=5500)
    modelslim([(source, tmp_path / "w8a8", {PROJECTIONS: "W8A8_DYNAMIC"})])
    command = QWEN3_DENSE.replace("parallel-size 1", "parallel-size 4").replace("40960", "256")
    flags = [*shlex.split(command.replace("seqs 4", "seqs 2")), "--skip-tokenizer-init"]
    env, log = ascend_sim.environment(devices=4) | VARIABLES | QUICK, tmp_path / "log"
    with served(tmp_path / "w8a8", flags, log, env) as web, ThreadPoolExecutor() as pool:
        batch = prompts(4, 30, 130)
        answers = pool.map(lambda prompt: tokens(complete(web, "qwen3", prompt)), batch)
        assert_greedy(reference(tmp_path / "w8a8-float"), batch, list(answers), INT8_ERROR)

        family = {
            name: psutil.Process(int(pid))
            for name, pid in re.findall(r"\((\w+) pid=(\d+)\)", log.read_text())
        }
        endless = {"model": "qwen3", "prompt": [5], "max_tokens": 5000, "ignore_eos": True}
        with web.stream("POST", "/v1/completions", json=endless | {"stream": True}) as stream:
            lines = stream.iter_lines()
            next(lines)
            family["Worker_TP2"].kill()
            assert any('"error"' in line for line in lines)
        deadline = time.monotonic() + 120
        while left := list(filter(is_alive, family.values())):
            assert time.monotonic() < deadline, left
            time.sleep(0.5)
    assert "VllmWorker-2 died unexpectedly" in log.read_text()


def test_two_replicas_on_one_machine_load_and_unload_an_adapter(tmp_path):
    model = checkpoint(tmp_path / "model", "qwen3", head_dim=32)
    request, judge = adapter(model, tmp_path, 1, ["k_proj", "gate_proj"], rank=8)
    flags = [
        *shlex.split(SMALL),
        "--data-parallel-size=2",
        "--api-server-count=1",
        "--enforce-eager",
    ]
    env = ascend_sim.environment(devices=2) | QUICK | {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    with served(model, flags, tmp_path / "log", env) as web:
        named = {"lora_name": "tuned", "lora_path": request.lora_path}
        web.post("/v1/load_lora_adapter", json=named).raise_for_status()
        assert_both_answer(web, "tuned", judge)
        web.post("/v1/unload_lora_adapter", json=named).raise_for_status()
        assert complete(web, "tuned", [5]).status_code == 404
    assert set(re.findall(r"near NPU (\d)", (tmp_path / "log").read_text())) == {"0", "1"}


class TestTwoNodes:
    """Each has one NPU and half the experts, so a request on either needs both."""

    @pytest.fixture(scope="class")
    def model(self, tmp_path_factory):
        experts = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 64}
        return checkpoint(tmp_path_factory.mktemp("model"), "qwen3_moe", head_dim=32, **experts)

    @pytest.fixture(scope="class")
    def tuned(self, model, tmp_path_factory):
        return adapter(model, tmp_path_factory.mktemp("lora"), 1, ["q_proj", "o_proj"], rank=8)

    @pytest.fixture(scope="class")
    def web(self, model, tuned, tmp_path_factory):
        logs = tmp_path_factory.mktemp("logs")
        with socket.create_server(("127.0.0.1", 0)) as spare:
            flags = [*shlex.split(SMALL + TWO_NODES), str(spare.getsockname()[1])]
        env = ascend_sim.environment(devices=2) | VARIABLES | QUICK | {"VLLM_SERVER_DEV_MODE": "1"}
        vllm = Path(sys.executable).with_name("vllm")
        with (logs / "second").open("w") as log:
            second = subprocess.Popen(
                [vllm, "serve", model, *flags, "--headless", "--data-parallel-start-rank", "1"],
                env=env | {"ASCEND_RT_VISIBLE_DEVICES": "1"},
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            env |= {"ASCEND_RT_VISIBLE_DEVICES": "0"}
            flags += ["--api-server-count", "1", f"--lora-modules=tuned={tuned.request.lora_path}"]
            with served(model, flags, logs / "first", env) as web:
                yield web
        finally:
            if second.poll() is None:
                os.killpg(second.pid, signal.SIGTERM)
            second.wait()

    def test_either_node_answers(self, web, model):
        assert_both_answer(web, "base", base(model).judge)

    def test_either_node_has_the_adapter(self, web, tuned):
        assert_both_answer(web, "tuned", tuned.judge)

    @pytest.mark.parametrize("level", [1, 2])
    def test_sleep_and_wake(self, web, model, level):
        web.post("/sleep", params={"level": level}).raise_for_status()
        assert web.get("/is_sleeping").json() == {"is_sleeping": True}
        web.post("/wake_up", params={"tags": "weights"}).raise_for_status()
        if level == 2:
            web.post("/collective_rpc", json={"method": "reload_weights"}).raise_for_status()
        web.post("/wake_up", params={"tags": "kv_cache"}).raise_for_status()
        assert_both_answer(web, "base", base(model).judge)
