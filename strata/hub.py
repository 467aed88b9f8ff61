"""Finds MODEL, its MTP block and its mmproj: at a local path, or on Hugging Face."""

from __future__ import annotations

import glob
import re
import shutil
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath

from stages.errors import ModelError
from stages.weights.checkpoint import Checkpoint
from stages.weights.folder_model import FolderDescription
from stages.weights.gguf_file import shard_names
from stages.weights.mtp import by_preference, open_mtp
from stages.weights.safetensors_file import INDEX, SINGLE_FILE, weight_files
from stages.weights.vision import PREPROCESSOR_FILES, VisionCheckpoint, mmproj_files, open_vision

_LISTING_TIMEOUT_S = 20
_SIDE_LISTING_TIMEOUT_S = 5  # a cached model with no MTP block or mmproj waits at every start
_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    *PREPROCESSOR_FILES,
    INDEX,
)
_HUB_NAME = re.compile(r"(\w[\w.-]{0,95}/\w[\w.-]{0,95})(?::(.{0,255}))?", re.ASCII)
_ENDING = re.compile(r"(-\d{5}-of-\d{5})?\.gguf$", re.IGNORECASE)
_QUANT = re.compile(r"(?<![a-z\d])(UD-)?([IT]?Q\d|B?FP?16|FP?32|MXFP4)(?![a-z\d]).*", re.IGNORECASE)
# A whole model may have "MTP" in its name; a draft block's file or folder starts with it.
_MTP_FILE = re.compile(r"(^|/)mtp(?=[-_./]).*\.gguf$", re.IGNORECASE)
_SIDE_FILE = re.compile(
    rf"mmproj|engram|{_MTP_FILE.pattern}|(^|[/.])imatrix[^/-]*\.gguf$", re.IGNORECASE
)


def _label(name: str) -> str:
    """Return the quant in a GGUF file's name, such as UD-Q4_K_XL, or else all of the name."""
    stem = _ENDING.sub("", PurePosixPath(name).name)
    return match[0] if (match := _QUANT.search(stem)) else stem


def _shards(name: str) -> list[str]:
    path = PurePosixPath(name)
    return [str(path.with_name(shard)) for shard in shard_names(path.name)]


def _gguf_models(names: Iterable[str]) -> list[str]:
    """Return the first file of each model among a repository's files."""
    models = (name for name in names if _ENDING.search(name) and not _SIDE_FILE.search(name))
    return sorted({_shards(name)[0] for name in models})


def _matches(models: list[str], quant: str, *, exact: bool) -> list[str]:
    """Find `quant` as a label or a file name, or else as the end of one: Q4_K_M for UD-Q4_K_M."""
    wanted = _ENDING.sub("", quant).lower()
    stems = {name: _ENDING.sub("", name).lower() for name in models}
    found = [name for name in models if wanted in (_label(name).lower(), stems[name])]
    if found or exact:
        return found
    endings = tuple(f"{mark}{wanted}" for mark in "-./") if wanted else ("",)
    return [name for name in models if stems[name].endswith(endings)]


def _choose_gguf(repo: str, names: Collection[str], quant: str) -> list[str]:
    """Return the shards of the one model that `quant` names. An empty `quant` matches all."""
    models = _gguf_models(names)
    if not models and quant:
        raise ModelError(f"{repo} has no GGUF model to take {quant!r} from")
    if not models:
        raise ModelError(f"{repo} has neither a safetensors checkpoint nor a GGUF model")
    found = _matches(models, quant, exact=False)
    if len(found) != 1:
        labels = [_label(name) for name in models]
        choices = {
            label if labels.count(label) == 1 else _ENDING.sub("", name)
            for name, label in zip(models, labels, strict=True)
            if name in (found or models)
        }
        problem = "several GGUF models" if found else "no GGUF model"
        raise ModelError(
            f"{repo} has {problem}{f' matching {quant!r}' if quant else ''}. "
            f"Give {repo}:QUANT with one of: {', '.join(sorted(choices))}"
        )
    return _shards(found[0])


def _repo_cache(repo: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE).expanduser() / f"models--{repo.replace('/', '--')}"


def _snapshots(repo: str) -> list[Path]:
    """Return the cached revisions, main first: another quant's download may have moved it on."""
    cache = _repo_cache(repo)
    reference = cache / "refs" / "main"
    main = reference.read_text().strip() if reference.is_file() else None
    return sorted(cache.glob("snapshots/*"), key=lambda s: (s.name != main, -s.stat().st_mtime))


def _cached_names(snapshot: Path) -> set[str]:
    return {str(path.relative_to(snapshot)) for path in snapshot.rglob("*") if path.is_file()}


def _cached(repo: str, quant: str, *, certain: bool) -> Path | None:
    """Find a whole model in the cache; if `certain`, only one that the hub could not better."""
    for snapshot in _snapshots(repo):
        names = _cached_names(snapshot)
        needed = {"config.json", "tokenizer.json"} if certain else {"config.json"}
        if not quant and names >= needed and names.issuperset(weight_files(snapshot)):
            return snapshot
        found = _matches(_gguf_models(names), quant, exact=certain)
        if len(found) == 1 and names.issuperset(_shards(found[0])):
            return snapshot / found[0]
    return None


def _require_room(repo: str, snapshot: Path, sizes: Mapping[str, int]) -> None:
    cache = _repo_cache(repo)
    needed = sum(size for name, size in sizes.items() if not (snapshot / name).exists())
    needed -= sum(part.stat().st_size for part in cache.glob("blobs/*.incomplete"))
    free = shutil.disk_usage(next(p for p in (cache, *cache.parents) if p.exists())).free
    if needed > free:
        raise ModelError(
            f"{repo} needs {needed / 1e9:.1f} GB more in {cache.parent}, which has "
            f"{free / 1e9:.1f} GB free. Make room, or set HF_HOME to a larger disk"
        )


class _Listing:
    """A repository's files, as the hub has them now."""

    def __init__(self, repo: str, timeout_s: float) -> None:
        from huggingface_hub import model_info

        info = model_info(repo, files_metadata=True, timeout=timeout_s)
        self.repo, self._snapshot = repo, _repo_cache(repo) / "snapshots" / str(info.sha)
        self.sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}

    def fetch(self, names: list[str]) -> Path:
        """Download some of the files, and return the folder that their names start from."""
        from huggingface_hub import snapshot_download

        if absent := [name for name in names if name not in self.sizes]:
            raise ModelError(f"{self.repo} lacks its file {absent[0]}")
        _require_room(self.repo, self._snapshot, {name: self.sizes[name] for name in names})
        patterns = [glob.escape(name) for name in names]
        return Path(snapshot_download(self.repo, allow_patterns=patterns))


def _download(repo: str, quant: str) -> Path:
    listing = _Listing(repo, _LISTING_TIMEOUT_S)
    names = listing.sizes.keys()
    if quant or "config.json" not in names or not names & {INDEX, SINGLE_FILE}:
        shards = _choose_gguf(repo, names, quant)
        return listing.fetch(shards) / shards[0]
    # The small files come first. They name the weights, and may show that we cannot run them.
    folder = listing.fetch([name for name in _SMALL_FILES if name in names])
    FolderDescription(folder)
    return listing.fetch(weight_files(folder))


def _explain(repo: str, error: Exception) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return f"{repo} is gated: accept its terms on Hugging Face, then run `hf auth login`"
    if isinstance(error, errors.RepositoryNotFoundError):
        return (
            f"{repo} is neither a path here nor a model on Hugging Face. "
            "If it is private, run `hf auth login`"
        )
    return f"{repo} could not be downloaded from Hugging Face: {' '.join(str(error).split()):.300}"


def _parse(model: str) -> Path | tuple[str, str]:
    """Return a path that exists, or a repository and a quant, which may be empty."""
    try:
        path = Path(model).expanduser()
        if model and path.exists():
            return path
    except (OSError, RuntimeError) as error:
        raise ModelError(f"The model {model!r:.300} cannot be read: {error!s:.100}") from None
    match = _HUB_NAME.fullmatch(model)
    if not match or match[1].endswith((".gguf", ".safetensors", ".json")):
        raise ModelError(
            f"The model {model!r:.300} does not exist. Give a checkpoint folder, a GGUF file, "
            "or a Hugging Face name: owner/repo or owner/repo:QUANT"
        )
    if not match[2] and path.parent.is_dir() and not _repo_cache(match[1]).exists():
        raise ModelError(
            f"The model {model!r} does not exist in the folder {path.parent.absolute()}. "
            "If you mean a Hugging Face name, run from another directory"
        )
    return match[1], match[2] or ""


def find_local_model(model: str) -> Path | None:
    """Like `locate_model` without the network: None where a download would be needed."""
    parsed = _parse(model)
    if isinstance(parsed, Path):
        return parsed
    return _cached(*parsed, certain=True) or _cached(*parsed, certain=False)


def locate_model(model: str) -> Path:
    """Return the folder or GGUF file for a path, `repo` or `repo:QUANT`, downloading if need be."""
    parsed = _parse(model)
    if isinstance(parsed, Path):
        return parsed
    if cached := _cached(*parsed, certain=True):
        return cached
    try:
        return _download(*parsed)
    except ModelError:
        raise
    except Exception as error:  # the hub's HTTP clients, which vary by version, share no base class
        if cached := _cached(*parsed, certain=False):
            return cached
        raise ModelError(_explain(parsed[0], error)) from error


def _mtp_files_beside(model: Path) -> list[Path]:
    folder = model if model.is_dir() else model.parent
    mtp = "[Mm][Tt][Pp]"
    paths = [*folder.glob(f"{mtp}*"), *folder.glob(f"{mtp}/*")]
    # Split models lie in a folder for each quant, next to MTP/.
    paths += (folder / "..").resolve().glob(f"{mtp}/*")
    return [path for path in paths if _MTP_FILE.search("/".join(path.parts[-2:]))]


def _first_that_fits(files: Iterable[Path], checkpoint: Checkpoint) -> Path | None:
    for file in by_preference(files):
        with suppress(ModelError):  # another model's, or cut short
            if block := open_mtp(checkpoint, file):
                return block.path
    return None


def _mtp_files(files: Iterable[PurePosixPath]) -> list[PurePosixPath]:
    return by_preference(file for file in files if _MTP_FILE.search(str(file)))


def _download_first(
    repo: str, choose: Callable[[Iterable[PurePosixPath]], list[PurePosixPath]]
) -> list[Path]:
    """Fetch the first of the repository's files that `choose` lists, if it can be reached."""
    try:
        listing = _Listing(repo, _SIDE_LISTING_TIMEOUT_S)
        files = choose(map(PurePosixPath, listing.sizes))
        return [listing.fetch(_shards(str(file))) / file for file in files[:1]]
    except ModelError:
        raise
    except Exception:  # as in `locate_model`
        return []


def locate_mtp(model: str, checkpoint: Checkpoint, *, download: bool) -> Path | None:
    """Find an MTP file for `model`, which lacks the block: beside it, or in its repository.

    It is an error only if there is one to download and the disk has no room for it.
    """
    if not checkpoint.spec.delta:
        return None
    parsed = _parse(model)
    if isinstance(parsed, Path):
        return _first_that_fits(_mtp_files_beside(checkpoint.path), checkpoint)
    repo = parsed[0]
    cached = (
        snapshot / name
        for snapshot in _snapshots(repo)
        for name in filter(_MTP_FILE.search, _cached_names(snapshot))
    )
    found = _first_that_fits(cached, checkpoint)
    if found or not download:
        return found
    return _first_that_fits(_download_first(repo, _mtp_files), checkpoint)


def locate_vision(model: str, checkpoint: Checkpoint, *, download: bool) -> VisionCheckpoint | None:
    """Open the model's vision tower: its own, an mmproj beside it, or one in its repository."""
    tower, parsed = open_vision(checkpoint), _parse(model)
    if tower or isinstance(parsed, Path) or not (checkpoint.is_gguf and checkpoint.spec.delta):
        return tower
    repo = parsed[0]
    files = mmproj_files(s / name for s in _snapshots(repo) for name in _cached_names(s))
    if download and not files:
        files = _download_first(repo, mmproj_files)
    return open_vision(checkpoint, files[0]) if files else None
