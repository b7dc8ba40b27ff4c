"""A worker for `--worker-cls`, whose short steps run the code that a GPU's CUDA graphs would record."""

import torch
from vllm.v1.worker.cpu_worker import CPUWorker

from steerline_server.engines.vllm import options
from steerline_server.engines.vllm.plugin import hooks

GRAPH_TOKENS = 24


class Worker(CPUWorker):
    def load_model(self, *args, **named):
        super().load_model(*args, **named)
        options.graph_tokens = lambda config: GRAPH_TOKENS
        # This fails if the code asks what a tensor holds, or is compiled in more variants than torch allows.
        in_one_graph = torch.compile(hooks.edit, dynamic=True, fullgraph=True)
        hooks._fused_edit = lambda: in_one_graph

    def compile_or_warm_up_model(self):
        assert self.steerline._tables.step.graph_tokens == GRAPH_TOKENS
        return super().compile_or_warm_up_model()
