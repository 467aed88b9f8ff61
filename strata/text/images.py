"""Images from data URLs, resized for the vision tower, and their place among a prompt's tokens."""

from __future__ import annotations

import base64
import hashlib
import io
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import ExifTags, UnidentifiedImageError
from PIL import Image as Pillow

from stages.messages import Image
from stages.weights.vision_spec import VisionSpec
from strata.text.errors import RequestError

MAX_PIXELS = 64_000_000  # as sent; it admits a phone's 50 megapixels
MAX_ASPECT = 200  # as in the models' own processor

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_TOO_LARGE = f"The image has more than the limit of {MAX_PIXELS:,} pixels"
# By EXIF orientation. `exif_transpose` also writes the other tags back, and fails on odd ones.
_TURNS = {
    2: Pillow.Transpose.FLIP_LEFT_RIGHT,
    3: Pillow.Transpose.ROTATE_180,
    4: Pillow.Transpose.FLIP_TOP_BOTTOM,
    5: Pillow.Transpose.TRANSPOSE,
    6: Pillow.Transpose.ROTATE_270,
    7: Pillow.Transpose.TRANSVERSE,
    8: Pillow.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class Picture:
    """An image as the tower takes it, which fills `rows * columns` tokens."""

    rows: int
    columns: int
    pixels: bytes  # uint8 RGB [height, width, 3]
    digest: bytes  # of the three above


def _payload(data_url: str) -> bytes:
    if not (head := _DATA_URL.match(data_url)):
        raise RequestError(
            "An image must be a base64 data URL (data:image/png;base64,...). "
            "The server fetches no URL and opens no path"
        )
    try:
        return base64.b64decode(data_url[head.end() :] + "==")  # some clients leave padding off
    except ValueError:
        raise RequestError("The image's data is not valid base64") from None


def _require_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise RequestError(f"{_TOO_LARGE}: it is {width} x {height}")
    if max(width, height) > MAX_ASPECT * min(width, height):
        raise RequestError(
            f"The image is {width} x {height}, but one side may be at most {MAX_ASPECT} times "
            "the other"
        )


def _to_rgb(image: Pillow.Image) -> Pillow.Image:
    """Transparent parts become white, as on a page: the colour under them is often black."""
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip rather than scale
        values = np.asarray(image)
        grey = (values >> 8).astype(np.uint8)
        if "transparency" in image.info:
            grey[values == image.info["transparency"]] = 255
        image = Pillow.fromarray(grey)
    if not image.has_transparency_data:
        return image.convert("RGB")
    page, layer = Pillow.new("RGB", image.size, "white"), image.convert("RGBA")
    page.paste(layer, mask=layer)
    return page


def _decode(data: bytes) -> Pillow.Image:
    """Return the first frame, upright. The data tells the format: clients mislabel it."""
    try:
        with Pillow.open(io.BytesIO(data), formats=_FORMATS) as image:
            _require_size(*image.size)
            rgb = _to_rgb(image)
            turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except RequestError:
        raise
    except UnidentifiedImageError:
        raise RequestError("The image is not a PNG, JPEG, WebP or GIF, or is damaged") from None
    except Pillow.DecompressionBombError:
        raise RequestError(_TOO_LARGE) from None
    except Exception as error:  # Pillow's decoders share no base class
        raise RequestError(f"The image is damaged or cut short: {error!s:.100}") from None
    return rgb if turn is None else rgb.transpose(turn)


def _token_grid(height: int, width: int, spec: VisionSpec) -> tuple[int, int]:
    """Return the rows and columns that the model's processor gives an image of this size."""
    side = spec.token_side
    rows, columns = round(height / side), round(width / side)
    if rows * columns * side**2 > spec.max_pixels:
        shrink = math.sqrt(height * width / spec.max_pixels)
        rows, columns = math.floor(height / shrink / side), math.floor(width / shrink / side)
    elif rows * columns * side**2 < spec.min_pixels:
        grow = math.sqrt(spec.min_pixels / (height * width))
        rows, columns = math.ceil(height * grow / side), math.ceil(width * grow / side)
    return max(rows, 1), max(columns, 1)


def read_image(data_url: str, spec: VisionSpec) -> Picture:
    """Decode and resize an image. A large one takes a while, so call this off the event loop."""
    image = _decode(_payload(data_url))
    rows, columns = _token_grid(image.height, image.width, spec)
    size = columns * spec.token_side, rows * spec.token_side
    pixels = image.resize(size, Pillow.Resampling.BICUBIC).tobytes()
    digest = hashlib.sha256(b"%d,%d," % (rows, columns) + pixels).digest()
    return Picture(rows, columns, pixels, digest)


def _token_ids(picture: Picture, vocab: int) -> list[int]:
    """Each id is drawn anew, so two images share a prefix of n ids once in about 2**(31 n)."""
    stream = hashlib.shake_128(picture.digest).digest(8 * picture.rows * picture.columns)
    ids: list[int] = (np.frombuffer(stream, "<u8") % (2**31 - vocab) + vocab).tolist()
    return ids


def place_images(
    ids: list[int], pictures: Sequence[Picture], spec: VisionSpec, vocab: int
) -> tuple[list[int], list[Image]]:
    """Widen each placeholder in `ids` to its picture's tokens."""
    if (count := ids.count(spec.token)) != len(pictures):
        cause = (
            "Text may not contain the placeholder token itself (<|image_pad|>)"
            if count > len(pictures)
            else "The chat template leaves out images in some kinds of message"
        )
        raise RequestError(
            f"The prompt has {count} image placeholders for {len(pictures)} images. {cause}"
        )
    widened: list[int] = []
    images, done = [], 0
    for picture in pictures:
        place = ids.index(spec.token, done)
        widened += ids[done:place]
        images.append(
            Image(
                start=len(widened),
                rows=picture.rows,
                columns=picture.columns,
                token=spec.token,
                pixels=picture.pixels,
            )
        )
        widened += _token_ids(picture, vocab)
        done = place + 1
    return widened + ids[done:], images
