"""What Llama 4 needs to take TRL's own step."""

from functools import wraps
from typing import Any

from transformers import PreTrainedModel


def expose_hidden_states(model: PreTrainedModel) -> None:
    """Call this after TRL has patched `forward`. Any other model is left alone.

    TRL asks `model.base_model` for the last hidden states. Llama 4's is the model itself, which returns logits.
    """
    if not model.config.model_type.startswith("llama4") or model.base_model is not model:
        return
    patched, decoder = model.forward, getattr(model, "language_model", model).model

    @wraps(patched)
    def forward(*args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("fused_lm_head"):
            return patched(*args, **kwargs)
        states: list[Any] = []

        def attach(_module: object, _inputs: object, output: Any) -> None:
            output.last_hidden_state, output.router_logits = states[-1][0], states[-1].get("router_logits")

        with (
            decoder.register_forward_hook(lambda _module, _inputs, output: states.append(output)),
            model.register_forward_hook(attach),
        ):
            return patched(*args, **kwargs | {"logits_to_keep": 1})

    model.forward = forward
