"""An image's file as pixels, the same for the trainer and for an engine."""

import base64
import hashlib
import io
from dataclasses import dataclass
from pathlib import Path

from PIL import ExifTags, Image, ImageOps

from sft.errors import InputError


@dataclass(frozen=True)
class Picture:
    path: str
    sha256: str

    def pixels(self) -> Image.Image:
        """Upright, in RGB, and on white where it is transparent, which is how vLLM reads a file."""
        image = ImageOps.exif_transpose(Image.open(io.BytesIO(self._content())))
        if image.mode.startswith("I;16"):  # Converting would make all but the darkest pixels white.
            image = image.convert("I").point(lambda value: value / 257)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image.convert("RGB")
        image.info.clear()
        return image

    def shape(self) -> tuple[int, int, int]:
        """The stored width and height and which way is up, without decoding."""
        with Image.open(io.BytesIO(self._content())) as image:
            return (*image.size, _orientation(image))

    def data_url(self) -> str:
        """A file that could be read in more than one way goes as a PNG of its `pixels`."""
        content = self._content()
        with Image.open(io.BytesIO(content)) as image:
            kind = image.format or ""
            is_plain = image.mode == "RGB" and not image.has_transparency_data and _orientation(image) == 1
        if not is_plain or kind not in ("PNG", "JPEG"):
            self.pixels().save(buffer := io.BytesIO(), kind := "PNG", compress_level=1)
            content = buffer.getvalue()
        return f"data:image/{kind.lower()};base64,{base64.b64encode(content).decode()}"

    def _content(self) -> bytes:
        try:
            content = Path(self.path).read_bytes()
        except OSError as error:
            raise InputError(f"The image {self.path} can no longer be read ({error.strerror}). Restore it.") from None
        if hashlib.sha256(content).hexdigest() != self.sha256:
            raise InputError(f"The image {self.path} has changed since the rows were read. Restore it.")
        return content


def _orientation(image: Image.Image) -> int:
    return image.getexif().get(ExifTags.Base.Orientation, 1)
