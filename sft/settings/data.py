from pydantic import Field, PositiveInt

from sft.settings.base import Group, Location


class DataSettings(Group):
    """Data"""

    dataset: Location
    """A JSON or JSON Lines file, or a Hub id (owner/name, or owner/name:subset)."""

    eval_dataset: Location | None = None
    """Rows to evaluate on. Default: the dataset's test split, else its validation split, else 10% of it."""

    prompt_key: str = "prompt"
    """The column that holds the prompt."""

    res_key: str = "res"
    """The column that holds the answer."""

    system: str | None = None
    """A system prompt for every row. Default: the model's own."""

    max_length: PositiveInt | None = None
    """The most tokens in a row, prompt and answer together. Default: the model's context."""

    eval_rows: PositiveInt | None = None
    """Evaluate on a seeded sample of this many rows. Default: all."""

    seed: int = Field(3123, ge=0, lt=2**32)
    """Seeds the split, the order of the rows, dropout and new weights."""
