"""Workers as actors of a local Ray cluster that never leaves the loopback interface."""

import os
import tempfile
from unittest import mock

from engines import (
    PINNED,
    UNCOMPILED,
    assert_greedy,
    checkpoint,
    engine,
    generate,
    prompts,
    reference,
)

import ascend_sim

BATCH = prompts(4, 50, 130)
LOCAL = {
    # On every system: with this, Ray takes 127.0.0.1 instead of asking the route to 8.8.8.8.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Under `uv run`, Ray would copy the project and install it again for its workers.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RES_OPTIONS": "attempts:0",  # torch would ask DNS for the name of the loopback address.
    "OMP_NUM_THREADS": "1",
}


def under_ray(model):
    import ray

    # The API server asks the clouds' metadata addresses even with usage statistics off.
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch("ray._private.node.Node.start_api_server"),
    ):
        ray.init(
            "local",
            num_cpus=1,
            resources={"NPU": 3},
            include_dashboard=False,
            object_store_memory=80 << 20,
            _temp_dir=folder,
        )
        try:
            # Another job has the first NPU.
            ray.get(ray.util.placement_group([{"NPU": 1}]).ready())
            options = {"tensor_parallel_size": 2, "max_num_seqs": 2, **UNCOMPILED}
            with engine(model, distributed_executor_backend="ray", **options) as llm:
                tokens = generate(llm, BATCH, 6)
                places = llm.collective_rpc(
                    lambda worker: (worker.device.index, os.environ["ASCEND_RT_VISIBLE_DEVICES"])
                )
            return tokens, places
        finally:
            ray.shutdown()


def test_tensor_parallel_on_the_npus_that_ray_hands_out(tmp_path):
    model = checkpoint(tmp_path, "qwen3", head_dim=32)
    env = PINNED | LOCAL | {"ASCEND_RT_VISIBLE_DEVICES": "1,2,3"}
    env["HOME"] = str(tmp_path)  # Ray writes a token there.
    tokens, places = ascend_sim.run(under_ray, model, devices=4, env=env)
    assert_greedy(reference(model), BATCH, tokens)
    assert sorted(places) == [(1, "1,2,3"), (2, "1,2,3")]
