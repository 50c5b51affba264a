"""From the last hidden states to the loss: the LM head, a few tokens at a time, and the routers' auxiliary loss."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from sft.model.footprint import LOGITS_CHUNK
from sft.training.objectives import Loss
from sft.training.step.decoder import compile_for_any_length


class ChunkedHead:
    """All logits at once would fill the GPU."""

    def __init__(self, model: PreTrainedModel, loss: Loss, compiled: bool) -> None:
        head, config = model.get_output_embeddings(), model.config.get_text_config()
        if [name for name, _ in head.named_parameters()] != ["weight"]:
            raise NotImplementedError("the LM head is more than one matrix")
        self._weight, self._loss = head.weight, loss
        scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        softcap = getattr(config, "final_logit_softcapping", None)
        # Dividing both by the temperature divides the capped logits by it.
        self._scale, self._softcap = scale / loss.temperature, softcap and softcap / loss.temperature
        self._logprobs = _compile_for_chunks(_logprobs) if compiled else _logprobs
        self._logits_gradient = _compile_for_chunks(_logits_gradient) if compiled else _logits_gradient

    @torch.no_grad()
    def logprobs(self, hidden: Tensor, targets: Tensor) -> Tensor:
        head, parts = self._weight, []
        for inputs, chunk in zip(hidden.to(head.dtype).split(LOGITS_CHUNK), targets.split(LOGITS_CHUNK), strict=True):
            parts.append(self._logprobs(self._logits(inputs), chunk.clone(), self._scale, self._softcap)[0])
        return torch.cat(parts)

    @torch.no_grad()
    def forward_backward(
        self, hidden: Tensor, targets: Tensor, weights: Tensor, sampled: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The loss and its gradient for `hidden`. The head's own gradient is added to `weight.grad`."""
        head, total, gradients = self._weight, torch.zeros((), device=hidden.device), []
        if not len(hidden):  # As in a step without signal. The kernels would be compiled again for that size.
            return total, hidden.clone()
        chunks = (tensor.split(LOGITS_CHUNK) for tensor in (hidden.to(head.dtype), targets, weights))
        for index, (inputs, chunk_targets, chunk_weights) in enumerate(zip(*chunks, strict=True)):
            chunk_sampled = None if sampled is None else sampled[index * LOGITS_CHUNK :][:LOGITS_CHUNK]
            logits, chunk_targets = self._logits(inputs), chunk_targets.clone()  # A view would be compiled apart.
            logprobs, logsumexp = self._logprobs(logits, chunk_targets, self._scale, self._softcap)
            with torch.enable_grad():
                chunk_loss = self._loss(logprobs.requires_grad_(), chunk_weights, chunk_sampled)
            (upstream,) = torch.autograd.grad(chunk_loss, logprobs)
            gradient = self._logits_gradient(logits, chunk_targets, logsumexp, upstream, self._scale, self._softcap)
            if head.requires_grad:
                head.grad.addmm_(gradient.T, inputs)
            gradients.append(gradient @ head)
            total += chunk_loss
        return total, torch.cat(gradients).to(hidden.dtype)

    def _logits(self, hidden: Tensor) -> Tensor:
        logits = hidden @ self._weight.T
        torch._dynamo.mark_static(logits, 1)  # Kernels for a vocabulary of any size are several times slower.
        return logits


def router_loss(router_logits: Sequence[Tensor], attention_mask: Tensor, config: PreTrainedConfig) -> Tensor:
    """The one that TRL takes for every mixture of experts."""
    experts, top_k = router_logits[0].shape[-1], config.get_text_config().num_experts_per_tok
    return load_balancing_loss_func(tuple(router_logits), experts, top_k, attention_mask)


def _compile_for_chunks(function: Callable[..., Any]) -> Callable[..., Any]:
    """A chunk of one token would be compiled again, in the middle of training."""
    compiled = compile_for_any_length(function)
    return lambda logits, *more: (compiled if len(logits) > 1 else function)(logits, *more)


def _final_logits(logits: Tensor, scale: float, softcap: float | None) -> Tensor:
    logits = logits.float() if scale == 1 else logits.float() * scale
    return softcap * torch.tanh(logits / softcap) if softcap else logits


def _logprobs(logits: Tensor, targets: Tensor, scale: float, softcap: float | None) -> tuple[Tensor, Tensor]:
    logsumexp = _final_logits(logits, scale, softcap).logsumexp(1)
    return _final_logits(logits.gather(1, targets[:, None])[:, 0], scale, softcap) - logsumexp, logsumexp


def _logits_gradient(
    logits: Tensor, targets: Tensor, logsumexp: Tensor, upstream: Tensor, scale: float, softcap: float | None
) -> Tensor:
    """`upstream` is the loss's gradient for each target's log-probability."""
    final = _final_logits(logits, scale, softcap)
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
    gradient = (is_target.float() - (final - logsumexp[:, None]).exp()) * (scale * upstream[:, None])
    return (gradient * (1 - (final / softcap).square()) if softcap else gradient).to(logits.dtype)
