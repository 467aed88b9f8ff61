import struct
import zlib
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from stages.weights.vision_spec import MAX_IMAGE_TOKENS, VisionSpec
from strata.text.errors import RequestError
from strata.text.images import _token_grid, place_images, read_image
from tests.support.vision import data_url, noise, saved

VOCAB, PAD = 1000, 7
SPEC = VisionSpec(
    **dict.fromkeys(("layers", "heads", "hidden_width", "mlp_width", "width", "position_side"), 1),
    patch_size=16,
    merge_size=2,
    mean=(0.5,) * 3,
    std=(0.5,) * 3,
    min_pixels=1024,
    max_pixels=MAX_IMAGE_TOKENS * 1024,
    token=PAD,
)
FILES = [saved(noise(64, 32), kind) for kind in ("PNG", "JPEG", "WEBP", "GIF")]


def pixels(data):
    picture = read_image(data_url(data), SPEC)
    return np.frombuffer(picture.pixels, np.uint8).reshape(picture.rows * 32, -1, 3)


def refusal(url):
    with pytest.raises(RequestError) as caught:
        read_image(url, SPEC)
    return str(caught.value)


def flat(mode, colour):
    return Image.new(mode, (32, 32), colour)


@settings(derandomize=True, max_examples=200)
@given(st.integers(1, 8000), st.integers(1, 8000), st.sampled_from([4096, 65536, 1 << 20]))
def test_the_grid_is_the_processors_and_within_the_cap(height, width, least):
    width = min(max(width, -(-height // 200)), height * 200)
    rows, columns = _token_grid(height, width, replace(SPEC, min_pixels=least))
    assert (32 * rows, 32 * columns) == smart_resize(height, width, 32, least, SPEC.max_pixels)
    assert rows * columns <= MAX_IMAGE_TOKENS


@pytest.mark.parametrize(
    ("image", "kind", "options", "colour"),
    [
        (flat("RGB", (200, 100, 50)), "WEBP", {"lossless": True}, (200, 100, 50)),
        (flat("CMYK", (0, 255, 255, 0)), "JPEG", {"progressive": True}, (255, 0, 0)),
        (flat("1", 1), "PNG", {}, (255, 255, 255)),
        (flat("RGBA", (0, 0, 0, 0)), "PNG", {}, (255, 255, 255)),
        (flat("RGBA", (200, 0, 0, 128)), "WEBP", {"lossless": True}, (227, 127, 127)),
        (flat("LA", (0, 51)), "PNG", {}, (204, 204, 204)),
        (flat("RGB", (1, 2, 3)), "PNG", {"transparency": (1, 2, 3)}, (255, 255, 255)),
        (flat("P", (10, 20, 30)), "PNG", {}, (10, 20, 30)),
        (flat("P", (10, 20, 30)), "PNG", {"transparency": b"\0"}, (255, 255, 255)),
        (flat("P", (10, 20, 30)), "GIF", {"transparency": 0}, (255, 255, 255)),
        (flat("I;16", 0x4040), "PNG", {}, (64, 64, 64)),
        (flat("I;16", 0x4040), "PNG", {"transparency": 0x4040}, (255, 255, 255)),
        *(
            (flat("RGB", "red"), kind, {"save_all": True, "append_images": [flat("RGB", 0)]}, "red")
            for kind in ("GIF", "PNG", "MPO")
        ),
    ],
)
def test_images_as_they_are_saved(image, kind, options, colour):
    found = pixels(saved(image, kind, **options)).astype(int)
    assert abs(found - np.asarray(flat("RGB", colour))).max() <= 1


@pytest.mark.parametrize("orientation", range(10))
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_a_photo_is_turned_upright(kind, orientation, tmp_path):
    exif = Image.Exif()
    exif[0x112] = orientation
    noise(64, 32).save(path := tmp_path / "photo", kind, exif=exif)
    with Image.open(path) as photo:
        assert np.array_equal(pixels(path.read_bytes()), ImageOps.exif_transpose(photo))


def test_base64_may_be_wrapped_or_unpadded():
    head, text = data_url(FILES[0] + bytes((1 - len(FILES[0])) % 3)).split(",")
    wrapped = "\r\n".join(text[at : at + 76] for at in range(0, len(text), 76))
    urls = f"{head},{text}", f"{head},{wrapped}", f"DATA:;charset=x;BASE64,{text.rstrip('=')}"
    assert len({read_image(url, SPEC) for url in urls}) == 1


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("http://127.0.0.1:9/a.png", "fetches no URL"),
        ("a.png", "opens no path"),
        ("data:image/svg+xml,<svg/>", "base64 data URL"),
        ("data:image/png;base64,A", "not valid base64"),
        ("data:image/png;base64,é", "not valid base64"),
        ("data:image/png;base64,", "not a PNG, JPEG, WebP or GIF"),
        (data_url(saved(flat("L", 0), "BMP")), "not a PNG, JPEG, WebP or GIF"),
        (data_url(saved(noise(201, 1))), "at most 200 times"),
        *((data_url(file[: len(file) * 3 // 4]), "damaged") for file in FILES),
    ],
    ids=lambda text: text[:24],
)
def test_refusals(url, cause):
    assert cause in refusal(url)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [8001, 10_000, 2**31 - 1])
def test_too_many_pixels_are_refused_from_the_header(side):
    header = b"IHDR" + struct.pack(">II", side, side) + FILES[0][24:29]
    data = FILES[0][:12] + header + struct.pack(">I", zlib.crc32(header)) + FILES[0][33:]
    assert "limit of 64,000,000 pixels" in refusal(data_url(data))


@pytest.mark.filterwarnings("ignore")
@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.sampled_from(FILES), st.dictionaries(st.integers(0, 200), st.integers(0, 255)))
def test_a_mutated_file_is_read_or_refused(file, changes):
    data = bytes(changes.get(index, byte) for index, byte in enumerate(file))
    try:
        assert pixels(data).size <= SPEC.max_pixels * 3
    except RequestError as error:
        assert str(error).startswith("The image ")


def test_placeholders_widen_to_ids_that_follow_from_the_picture():
    wide, other = (read_image(data_url(saved(noise(64, 32, seed))), SPEC) for seed in (0, 1))
    ids, images = place_images([1, PAD, 2, PAD, PAD, 3], [wide, other, wide], SPEC, VOCAB)
    assert [(each.start, each.end, each.token) for each in images] == [
        (start, start + 2, PAD) for start in (1, 4, 6)
    ]
    assert [each.pixels for each in images] == [wide.pixels, other.pixels, wide.pixels]
    assert [token for token in ids if token < VOCAB] == [1, 2, 3] and max(ids) < 2**31
    assert ids[1:3] == ids[6:8] and len(set(ids)) == 3 + 4


def test_equal_pixels_on_another_grid_get_other_ids():
    files = (saved(Image.new("RGB", size)) for size in ((64, 32), (32, 64)))
    ids, _ = place_images([PAD] * 2, [read_image(data_url(f), SPEC) for f in files], SPEC, VOCAB)
    assert len(set(ids)) == 4


@pytest.mark.parametrize(("count", "cause"), [(2, "may not contain"), (0, "leaves out")])
def test_placeholders_must_match_the_pictures(count, cause):
    with pytest.raises(RequestError, match=f"{count} image placeholders for 1 images.*{cause}"):
        place_images([1] + [PAD] * count, [read_image(data_url(FILES[0]), SPEC)], SPEC, VOCAB)
