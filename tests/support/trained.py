"""The trained test models of the outside test data."""

import json

TRAINED = ["tiny-flash-next", "tiny-qwen3.6"]
GGUF_FILES = [
    *((model, f"{model}-BF16.gguf") for model in TRAINED),
    *((model, f"{model}-mixed-00001-of-00003.gguf") for model in TRAINED),
    ("tiny-flash-next", "tiny-flash-next-fused-Q8_0.gguf"),
]


def text_prompts(shared, model):
    expected = json.loads((shared / "test-models" / model / "expected.json").read_text())
    return [prompt for prompt in expected["prompts"] if prompt["name"] != "image"]
