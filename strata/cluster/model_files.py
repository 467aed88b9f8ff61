"""Finds a stage's files on a node other than the launcher's, and checks that they are the same."""

from __future__ import annotations

from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from stages.errors import ModelError
from stages.messages import StagePlan
from stages.weights.checkpoint import open_checkpoint
from stages.weights.gguf_file import shard_names
from stages.weights.safetensors_file import weight_files
from strata.hub import locate_model, locate_mtp, locate_vision

_SAMPLES, _SAMPLE_BYTES = 64, 4096  # of each file


class Origin(NamedTuple):
    """The model as the launcher has it."""

    hub_name: str | None  # None: it was named by its path
    digests: dict[str, str]  # by path


def origin_of(model: str, plan: StagePlan) -> Origin:
    paths = filter(None, {plan.model_path, plan.mtp_path, plan.vision_path})
    is_path = Path(model).expanduser().exists()
    return Origin(None if is_path else model, {path: _digest(Path(path)) for path in paths})


def localize(plan: StagePlan, origin: Origin) -> StagePlan:
    """Return the plan with this node's paths. A model from the hub is downloaded if need be."""
    name = origin.hub_name
    model = _same(locate_model(name) if name else None, plan.model_path, origin)
    checkpoint, mtp, vision = open_checkpoint(Path(model)), plan.mtp_path, plan.vision_path
    if mtp and plan.end_layer == checkpoint.spec.layers:
        found = None
        if name and not Path(mtp).exists():
            found = locate_mtp(name, checkpoint, download=True)
        mtp = _same(found, mtp, origin)
    if vision and plan.first_layer == 0:
        tower = locate_vision(name, checkpoint, download=True) if name else None
        vision = _same(tower.path if tower else None, vision, origin)
    return replace(plan, model_path=model, mtp_path=mtp, vision_path=vision)


def _same(found: Path | None, original: str, origin: Origin) -> str:
    path = found or Path(original)
    if not path.exists():
        raise ModelError(
            f"{path} does not exist there. A model that is named by its path must lie at that "
            "path on every node; one with a Hugging Face name is downloaded by each"
        )
    if _digest(path) != origin.digests[original]:
        raise ModelError(
            f"{path} differs from {original} on the launcher's node. Copy it again or, if it is "
            "from Hugging Face, remove the older revision from the cache"
        )
    return str(path)


def _digest(path: Path) -> str:
    """Sizes and samples tell another revision or quant in a moment, though not one bad byte."""
    if path.is_dir():
        # An MTP block's folder may hold only some of the files that its index names.
        names = ["config.json", *weight_files(path)]
        files = [path / name for name in names if (path / name).exists()]
    else:
        files = [path.with_name(name) for name in shard_names(path.name)]
    digest = sha256()
    for file in files:
        try:
            with file.open("rb") as stream:
                size = file.stat().st_size
                digest.update(str(size).encode())
                for sample in range(_SAMPLES):
                    stream.seek(size * sample // _SAMPLES)
                    digest.update(stream.read(_SAMPLE_BYTES))
        except OSError as error:
            raise ModelError(f"{file} cannot be read: {error.strerror}") from None
    return digest.hexdigest()
