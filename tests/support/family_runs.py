"""Short runs of the families' models."""

import json

from tests.support import drawings, tiny
from tests.support.families import VISION_FAMILIES

RECIPE = {"max_steps": 2, "eval_steps": 1, "batch_size": 4, "max_new_tokens": 8, "trainer": {"warmup_steps": 0}}
FULL = {"learning_rate": 1e-3}
LORA = {"lora": 8, "learning_rate": 5e-3}
_QUESTION = "Which of the four is the colour of this, in one word?"
"""It has more tokens than a family's window."""


def write_rows(family, folder, images=True):
    """For a vision family, some rows have images, unless told otherwise."""
    rows = [{"prompt": f"{_QUESTION} {thing}", "res": colour} for thing, colour in tiny.COLOURS.items()]
    if images and family in VISION_FAMILIES:
        return drawings.write_dataset(folder, each=2, scored=1, question=_QUESTION, also=rows[:2])
    (folder / "text.json").write_text(json.dumps({"train": rows * 2, "test": rows}))
    return folder / "text.json"


def last_step_wins():
    return tiny.scripted(0.0, 0.5, 1.0)
