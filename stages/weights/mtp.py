"""The multi-token prediction (MTP) block, from a model's own files or from separate ones."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path, PurePath

from stages.errors import ModelError
from stages.weights.checkpoint import Checkpoint
from stages.weights.files import reading
from stages.weights.folder_model import MTP_ROOT, match_safetensors_mtp
from stages.weights.gguf_file import read_gguf
from stages.weights.gguf_model import match_gguf_mtp
from stages.weights.safetensors_file import INDEX, weight_files
from stages.weights.spec import ModelSpec


def by_preference[P: PurePath](files: Iterable[P]) -> list[P]:
    """Order MTP files: those without an embedding and head of their own first, then Q8_0."""

    def rank(file: P) -> tuple[bool, bool, P]:
        name = file.name.lower()
        return "shared" not in name, "q8_0" not in name, file

    return sorted(files, key=rank)


def _from_gguf(path: Path, spec: ModelSpec) -> Checkpoint | None:
    file = read_gguf(path)
    stored = match_gguf_mtp(file, spec)
    return Checkpoint(file.path, spec, stored, file.metadata) if stored else None


def _from_safetensors(path: Path, files: list[Path], spec: ModelSpec) -> Checkpoint | None:
    stored = match_safetensors_mtp(path, files, spec)
    return Checkpoint(path, spec, stored, metadata={}) if stored else None


def _indexed_files(folder: Path) -> list[Path]:
    return [folder / name for name in weight_files(folder, MTP_ROOT)]


def _from_ggufs(files: list[Path], spec: ModelSpec) -> Checkpoint | None:
    """Return the first block that fits, or else raise the first file's error."""
    errors = []
    for file in by_preference(files):
        try:
            if block := _from_gguf(file, spec):
                return block
        except ModelError as error:
            errors.append(error)
    if errors:
        raise errors[0]
    return None


def _from_folder(folder: Path, spec: ModelSpec) -> Checkpoint | None:
    with reading(folder):
        files = sorted(folder.iterdir())
    ggufs = [file for file in files if file.suffix.lower() == ".gguf"]
    loose = [file for file in files if file.suffix == ".safetensors"]
    if files and not ggufs and not loose:
        raise ModelError(
            f"{folder} holds no GGUF or safetensors file. Folders converted for the C++ engine are "
            "not read: give the MTP block's GGUF (mtp-*.gguf), or the checkpoint that it came from"
        )
    indexed = _indexed_files(folder) if folder / INDEX in files else []
    return _from_safetensors(folder, indexed or loose, spec) or _from_ggufs(ggufs, spec)


def _from_path(path: Path, spec: ModelSpec) -> Checkpoint | None:
    with reading(path):
        is_folder = path.is_dir()
    if is_folder:
        return _from_folder(path, spec)
    if path.suffix != ".safetensors":
        return _from_gguf(path, spec)
    indexed = _indexed_files(path.parent) if path.with_name(INDEX).exists() else []
    return _from_safetensors(path, indexed if path in indexed else [path], spec)


def open_mtp(checkpoint: Checkpoint, path: Path | None = None) -> Checkpoint | None:
    """Check the headers of the block in `path`, or else of the model's own, which it may lack.

    The result has the model's spec and holds layer number `spec.layers` alone: see `mtp_tensors`.
    Its `path` opens it again.
    """
    spec, own = checkpoint.spec, checkpoint.path
    if path is None:
        if not spec.delta:
            return None
        if checkpoint.is_gguf:
            return _from_gguf(own, spec)
        return _from_safetensors(own, _indexed_files(own), spec)
    if not spec.delta:
        raise ModelError(f"{path} cannot draft for {own}: {spec.family} models have no MTP block")
    if block := _from_path(path.absolute(), spec):
        return block
    raise ModelError(
        f"{path} holds no MTP block: it has no tensor named mtp.* or blk.{spec.layers}.nextn.*"
    )
