from typing import Self

from pydantic import Field, PositiveInt, model_validator

from sft.settings.base import Group, Location


class ModelSettings(Group):
    """Model"""

    model: Location
    """A Hub id or a folder that holds a model, or an adapter to merge into its base model."""

    trust_remote_code: bool = False
    """Run the Python code that comes with the model."""

    yarn_factor: float | None = Field(None, gt=1)
    """Stretch the context this many times with YaRN, in the trainer, the engine and best/."""

    yarn_original_length: PositiveInt | None = None
    """The context that the model was trained with. Default: its max_position_embeddings."""

    @model_validator(mode="after")
    def _yarn_has_a_factor(self) -> Self:
        if self.yarn_original_length and not self.yarn_factor:
            raise ValueError("--yarn_original_length does nothing alone. Add --yarn_factor.")
        return self
