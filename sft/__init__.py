"""Fine-tune an LLM with TRL, and lend the same GPU to vLLM at every evaluation."""

from typing import TYPE_CHECKING, Any

from sft.api import generate, train_and_evaluate

if TYPE_CHECKING:
    from sft.training.drop_in import SFTTrainerWithVLLMEval

__all__ = ["SFTTrainerWithVLLMEval", "generate", "train_and_evaluate"]
__version__ = "0.2.0"


def __getattr__(name: str) -> Any:
    # Importing TRL takes seconds, which `--help` and a refused flag must not pay.
    if name == "SFTTrainerWithVLLMEval":
        from sft.training.drop_in import SFTTrainerWithVLLMEval

        return SFTTrainerWithVLLMEval
    raise AttributeError(f"module 'sft' has no attribute {name!r}")
