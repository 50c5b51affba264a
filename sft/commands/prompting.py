"""How a model is prompted when there are no references to say whether it reasons."""

from contextlib import suppress

from sft.data.rendering import REMEMBERED_FORMS, Renderer
from sft.data.rows import Forms, Row
from sft.data.template import QUESTION, Unprintable
from sft.training.description import ModelDescription, vision_of


class Prompter:
    """A model that sft trained is prompted as it was then, and any other as its own template would prompt it."""

    def __init__(self, model: ModelDescription) -> None:
        self._model = model
        self._vision = vision_of(model)
        self._renderers: dict[tuple[bool, Forms], Renderer] = {}
        self._reasons = self._would_reason(None)

    def renderer(self, raw: bool = False, row: Row | None = None) -> Renderer:
        reasons = self._would_reason(row) if row and row.template_args else self._reasons
        return self._made(raw, Forms(reasons and not raw, bool(row and row.uses_tools)))

    def _would_reason(self, row: Row | None) -> bool:
        """Its template then ends a prompt at another place than where a plain answer starts."""
        template = self._made(False, Forms()).template
        if template.prints_reasoning and REMEMBERED_FORMS not in self._model.tokenizer.init_kwargs:
            with suppress(Unprintable):  # Rendering the row reports it.
                return template.apply([QUESTION], row, prompting=True) != template.head([QUESTION], row)
        return False

    def _made(self, raw: bool, forms: Forms) -> Renderer:
        if (raw, forms) not in self._renderers:
            self._renderers[raw, forms] = Renderer(
                self._model.tokenizer, self._model.stop_ids, not raw, forms, self._vision
            )
        return self._renderers[raw, forms]
