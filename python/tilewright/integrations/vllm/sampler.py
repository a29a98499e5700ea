"""vLLM's sampler, with temperature, min-p, top-k, top-p and the draw as one kernel call."""

from typing import Any

import torch
from torch import Tensor
from vllm.config.model import PROCESSED_LOGPROBS_MODES
from vllm.v1.worker.cpu.sampler import CPUSampler, CPUSamplingStates

from tilewright import ops


class _States(CPUSamplingStates):
    """Leaves the logits alone, and tells the sampler that it need not copy them."""

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        super().add_request(req_idx, sampling_params)
        return False

    def apply_temperature(self, *_: Any) -> None:
        pass

    def apply_min_p(self, *_: Any) -> None:
        pass


class Sampler(CPUSampler):
    def __init__(self, runner: Any) -> None:
        config = runner.model_config
        sizes = (runner.max_num_reqs, runner.vocab_size, runner.device)
        super().__init__(
            runner.vllm_config,
            *sizes,
            runner.req_states,
            logprobs_mode=config.logprobs_mode,
            enable_trace_replay=config.enable_trace_replay,
            return_sampling_mask=config.return_sampling_mask,
        )
        self.sampling_states = _States(*sizes)

    def sample(
        self,
        logits: Tensor,
        expanded_idx_mapping: Tensor,
        idx_mapping: Tensor,
        idx_mapping_np: Any,
        pos: Tensor,
        *batch: Any,
        return_logprobs: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """Returns the tokens, and the logits that they were drawn from if anyone will read them."""
        mappings = (expanded_idx_mapping, idx_mapping, idx_mapping_np)
        logits = self.apply_sampling_params(logits, *mappings, pos, *batch, skip_top_k_top_p=True)
        states = self.sampling_states
        seeds, temperature, min_p, top_k, top_p = (
            getattr(states, name).index_select(0, expanded_idx_mapping)
            for name in ("seeds", "temperature", "min_p", "top_k", "top_p")
        )
        filters = {"min_p": min_p, "top_k": top_k, "top_p": top_p, "rank_ties": True}
        tokens = torch.empty_like(seeds)
        ops.sample(tokens, logits, seeds, pos, temperature=temperature, **filters)

        shows_logits = return_logprobs and self.logprobs_mode in PROCESSED_LOGPROBS_MODES
        if shows_logits or self.return_sampling_mask:
            logits = logits.float() / temperature.where(temperature > 0, 1.0).unsqueeze(1)
            ops.filter_logits(logits, logits, **filters)
        return tokens, logits
