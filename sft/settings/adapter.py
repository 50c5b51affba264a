"""LoRA and QLoRA, under the names that TRL gives their options, and the tokens that a run adds."""

from typing import Annotated, Any, Self

import yaml
from pydantic import Field, PositiveInt, field_validator, model_validator

from sft.settings.base import Flag, Group, Location
from sft.settings.parsing import parse_yaml_as_text

DEFAULT_RANK = 16
DEFAULT_LEARNING_RATE = 2e-4
"""Of an adapter. A run records it, and so keeps it if it changes here."""
ALL_LINEAR = ("all-linear",)
"""PEFT's own choice of targets, which runs had before --lora_target_modules existed."""

_OPTIONS = ("lora_alpha", "lora_dropout", "lora_target_modules", "lora_modules_to_save", "use_rslora", "use_dora")


class AdapterSettings(Group):
    """LoRA, QLoRA and new tokens"""

    lora: Annotated[PositiveInt | None, Flag(value_optional=True, shared="value")] = None
    """Train a LoRA adapter of this rank (16 if given bare). Default: train all weights."""

    qlora: Annotated[PositiveInt | None, Flag(value_optional=True, shared="value")] = None
    """Like --lora, on a base model held in 4 bits."""

    lora_alpha: Annotated[PositiveInt | None, Flag(shared="value")] = None
    """The adapter's output is scaled by this over the rank. Default: twice the rank."""

    lora_dropout: Annotated[float | None, Flag(shared="value")] = Field(None, ge=0, lt=1)
    """Dropout on the adapter's inputs. It turns off --fast_step."""

    lora_target_modules: Annotated[tuple[str, ...], Flag(shared="value")] = ()
    """The layers to adapt, such as q_proj,v_proj or 'layers.0.*'. Default: the language model's linear layers and
    experts."""

    lora_modules_to_save: Annotated[tuple[str, ...], Flag(shared="value")] = ()
    """Modules to train whole beside the adapter, such as embed_tokens,lm_head."""

    use_rslora: Annotated[bool, Flag(shared="value")] = False
    """Rank-stabilized LoRA: scale by alpha over the square root of the rank."""

    use_dora: Annotated[bool, Flag(shared="value")] = False
    """DoRA: learn each output's magnitude apart from its direction."""

    adapter: Annotated[Location | None, Flag(may_name_file=True, shared="name")] = None
    """An existing LoRA adapter to train further: a folder, a Hub id, a checkpoint or a run."""

    add_tokens: Annotated[tuple[str, ...], Flag(shared="value")] = ()
    """Tokens to add, such as '<sql>,</sql>'. An adapter trains their embeddings, even if they exist already."""

    @field_validator("lora", "qlora", mode="before")
    @classmethod
    def _parse_rank(cls, value: Any) -> Any:
        return {"true": DEFAULT_RANK, "false": None}.get(str(value).lower(), value)

    @field_validator("lora_target_modules", "lora_modules_to_save", "add_tokens", mode="before")
    @classmethod
    def _parse_names(cls, value: Any) -> Any:
        names = _split(value) if isinstance(value, str) else value
        if names is None:
            return ()
        if not isinstance(names, list | tuple) or not all(isinstance(name, str) and name for name in names):
            raise ValueError("""give names with commas between them, or a list such as '["a", "b"]'""")
        return tuple(dict.fromkeys(names))

    @model_validator(mode="after")
    def _check_adapter(self) -> Self:
        if self.lora and self.qlora:
            raise ValueError("--lora and --qlora are both given. Keep one.")
        if given := ", ".join(f"--{name}" for name in _OPTIONS if getattr(self, name)):
            if self.adapter:
                raise ValueError(f"--adapter keeps the options that it was made with. Remove {given}.")
            if not (self.lora or self.qlora):
                raise ValueError(f"Without an adapter, all weights train. Add --lora or --qlora, or remove {given}.")
        if ALL_LINEAR[0] in self.lora_target_modules and self.lora_target_modules != ALL_LINEAR:
            raise ValueError("--lora_target_modules takes all-linear only by itself. Remove it, or the other names.")
        return self


def _split(text: str) -> Any:
    """A token such as [SEP] is in brackets too, so only quotes inside them make a list."""
    if not text.replace(" ", "").startswith(('["', "['")):
        return [name.strip() for name in text.split(",")]
    try:
        return parse_yaml_as_text(text)
    except yaml.YAMLError:
        return text
