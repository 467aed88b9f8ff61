import json

import pytest
import torch
from torch.profiler import profile
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from stages.messages import Admission
from stages.models.vision import VisionTower
from stages.weights.checkpoint import open_checkpoint
from stages.weights.vision import open_vision
from stages.weights.vision_spec import _LIBRARY_BYTES, MAX_IMAGE_TOKENS
from strata.text.images import place_images, read_image
from tests.support.pipeline import SCORING, Pipeline, logprobs_of
from tests.support.vision import (
    PREPROCESSOR,
    as_image,
    data_url,
    noise,
    random_tower,
    saved,
    with_tower,
    write_mmproj,
)

MODELS = ["tiny-flash-next", "tiny-qwen3.6"]
# One layer of the published towers, whose heads are 72 wide.
FULL_WIDTH = {"depth": 1, "hidden_size": 1152, "num_heads": 16, "intermediate_size": 4304}


def expected_features(reference, image):
    inputs = Qwen2VLImageProcessorPil(**PREPROCESSOR)(images=[image], return_tensors="pt")
    with torch.no_grad():
        return reference(inputs["pixel_values"], inputs["image_grid_thw"]).pooler_output


def prepared(image, vision):
    return as_image(read_image(data_url(saved(image)), vision.spec))


def largest(vision):
    side = vision.spec.token_side
    image = prepared(noise(64 * side, 32 * side), vision)
    assert image.rows * image.columns == MAX_IMAGE_TOKENS
    return image


@pytest.mark.parametrize("family", ["qwen4_exp", "qwen3_5_moe"])
def test_the_tower_equals_transformers(family, random_checkpoint, tmp_path):
    reference, placed = random_tower(family), []
    folder = with_tower(random_checkpoint(family), tmp_path, reference)
    vision = open_vision(open_checkpoint(folder))
    tower = VisionTower(vision, "cpu", False, placed.append)
    assert sum(placed) == vision.nbytes and tower.nbytes == vision.spec.weight_bytes(half=False)
    for image in (noise(75, 41), noise(8, 96), noise(1, 1)):
        expected = expected_features(reference, image)
        torch.testing.assert_close(tower(prepared(image, vision)), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("kind", "gap"), [("F32", 1e-4), ("F16", 1e-4), ("Q8_0", 0.05)])
def test_an_mmproj_of_each_type(kind, gap, random_checkpoint, tmp_path):
    reference, image = random_tower(), noise(40, 56)
    checkpoint = open_checkpoint(with_tower(random_checkpoint("qwen3_5_moe"), tmp_path, reference))
    vision = open_vision(checkpoint, write_mmproj(tmp_path / "mmproj.gguf", reference, kind))
    features = VisionTower(vision, "cpu", True, print)(prepared(image, vision))
    torch.testing.assert_close(features, expected_features(reference, image), atol=gap, rtol=0)


def test_the_largest_image_stays_within_the_workspace(random_checkpoint, tmp_path):
    reference = random_tower(depth=1, num_heads=1, intermediate_size=240)
    folder = with_tower(random_checkpoint("qwen3_5_moe"), tmp_path, reference)
    vision = open_vision(open_checkpoint(folder))
    tower, image = VisionTower(vision, "cpu", True, print), largest(vision)
    with profile(profile_memory=True) as run:
        tower(image)
    events = sorted(run.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    peak = torch.tensor([event.nbytes() for event in events]).cumsum(0).max()
    bound = vision.spec.workspace_bytes(half=False) - _LIBRARY_BYTES
    assert bound / 2 < peak <= bound


@pytest.mark.gpu
@pytest.mark.parametrize(("exact", "gap"), [(True, 1e-4), (False, 0.02)])
def test_on_a_gpu_it_is_right_and_within_its_plan(exact, gap, random_checkpoint, tmp_path):
    reference, image = random_tower(**FULL_WIDTH), noise(75, 41)
    folder = with_tower(random_checkpoint("qwen3_5_moe"), tmp_path, reference)
    vision = open_vision(open_checkpoint(folder))
    tower, expected = VisionTower(vision, "cuda", exact, print), expected_features(reference, image)
    assert tower.nbytes == vision.spec.weight_bytes(half=not exact)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert (tower(prepared(image, vision)).cpu() - expected).norm() < gap * expected.norm()
    assert tower(largest(vision)).isfinite().all()
    assert torch.cuda.max_memory_allocated() - before <= vision.spec.workspace_bytes(half=not exact)


@pytest.mark.parametrize("model", MODELS)
def test_the_converters_mmproj_equals_the_checkpoints_tower(model, shared):
    root = shared / "test-models" / model
    paths = root / "hf", root / "gguf" / f"{model}-BF16.gguf"
    own, beside = (open_vision(open_checkpoint(path)) for path in paths)
    assert beside.path.name == "mmproj-BF16.gguf" and beside.spec == own.spec
    image = prepared(noise(100, 70), own)
    assert torch.equal(*(VisionTower(each, "cpu", True, print)(image) for each in (own, beside)))


def check_image_prompt(root, path, chunks, kernels=None, on_cpu=False):
    prompts = json.loads((root / "expected.json").read_text())["prompts"]
    expected = next(prompt for prompt in prompts if prompt["name"] == "image")
    vision, ids = open_vision(open_checkpoint(path)), expected["ids"]
    plan = {"vision_path": str(vision.path), "vision_on_cpu": on_cpu}
    pipeline = Pipeline(path, [3], context=128, kernels=kernels, plan=plan)
    first, count = ids.index(vision.spec.token), ids.count(vision.spec.token)
    picture = read_image(data_url((root / "image.png").read_bytes()), vision.spec)
    templated = ids[:first] + ids[first + count - 1 :]
    prompt, images = place_images(templated, [picture], vision.spec, pipeline.spec.vocab)
    assert len(prompt) == len(ids)
    for chunk, steps in chunks.items():
        tokens, admission = expected["tokens"][:steps], Admission(SCORING, len(ids), images=images)
        for start in range(0, len(prompt), chunk):
            more = {"outputs": start + chunk >= len(ids), "admission": None if start else admission}
            (samples,) = pipeline.run(pipeline.segment(prompt[start:][:chunk], start, **more))
        for position, token in enumerate(tokens[:-1], len(prompt)):
            samples += pipeline.run(pipeline.segment([token], position))[0]
        assert [sample.token for sample in samples] == tokens
        assert logprobs_of(samples, tokens) == pytest.approx(expected["logprobs"][:steps], abs=1e-4)


@pytest.mark.parametrize("model", MODELS)
def test_the_image_prompt_on_two_stages_whole_and_cut_inside_the_image(model, shared):
    root = shared / "test-models" / model
    check_image_prompt(root, root / "hf", {128: 48, 17: 14, 6: 14})


@pytest.mark.gpu
@pytest.mark.parametrize(("model", "on_cpu"), [(MODELS[0], False), (MODELS[1], True)])
def test_the_image_prompt_on_a_gpu(model, on_cpu, shared):
    from stages.kernels.choose import choose_kernels

    root = shared / "test-models" / model
    path = root / "gguf" / f"{model}-BF16.gguf"
    spec = open_checkpoint(path).spec
    kernels, _ = choose_kernels(torch.device("cuda:0"), spec, exact=True, threads=1)
    check_image_prompt(root, path, {128: 48, 17: 48, 6: 48}, kernels, on_cpu)
