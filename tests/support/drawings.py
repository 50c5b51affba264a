"""Pictures to learn from. Every row has the same question, so only its picture can tell the answer."""

import json
import random

from PIL import Image, ImageDraw

QUESTION = "colour of the"
NAMES = {"blue": "sky", "green": "grass", "red": "coal"}
"""Names that no model would give unless it is taught them."""


def draw(path, colour, seed=0, size=(64, 64)):
    chance, image = random.Random(seed), Image.new("RGB", size, "white")
    margins = [chance.randrange(side // 4) for side in size * 2]
    box = (*margins[:2], size[0] - margins[2], size[1] - margins[3])
    pen = ImageDraw.Draw(image)
    chance.choice([pen.ellipse, pen.rectangle])(box, fill=colour)
    image.save(path)
    return path


def write_dataset(folder, each=8, scored=2, question=QUESTION, names=NAMES, also=()):
    """`also` are rows for both sides."""
    (folder / "pictures").mkdir()

    def rows(numbers):
        for number in numbers:
            for colour, name in names.items():
                path = draw(folder / "pictures" / f"{colour}{number}.png", colour, f"{colour}{number}")
                yield {"prompt": question, "image": f"pictures/{path.name}", "res": name}
        yield from also

    splits = {"train": list(rows(range(each))), "test": list(rows(range(each, each + scored)))}
    (folder / "shapes.json").write_text(json.dumps(splits))
    return folder / "shapes.json"
