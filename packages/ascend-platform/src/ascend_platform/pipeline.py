"""vLLM's relay of sampled tokens between pipeline stages, on the NPU's streams."""

from typing import Any

from vllm.v1.worker.gpu import pp_utils

from ascend_platform.patches import npu_streams


class PPHandler(pp_utils.PPHandler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        with npu_streams():
            super().__init__(*args, **kwargs)

    def broadcast(self, *args: Any, **kwargs: Any) -> None:
        with npu_streams():
            super().broadcast(*args, **kwargs)

    def broadcast_drafts(self, *args: Any, **kwargs: Any) -> None:
        with npu_streams():
            super().broadcast_drafts(*args, **kwargs)

    def receive(self, *args: Any, **kwargs: Any) -> bool:
        # vLLM would join the broadcast only after sending the next step. Joining at once keeps
        # one order of communication on all stages, so none depends on two HCCL calls overlapping.
        self._broadcast_ready = False
        return super().receive(*args, **kwargs)

    def _post_recv(self, recv: pp_utils.DeferredRecv) -> pp_utils.PendingRecv:
        with npu_streams():
            return super()._post_recv(recv)
