"""Opens the model that a user names: one file, any of its shards, or a file on the Hugging Face Hub."""

import re
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from gguf import Keys

from parity.errors import ParityError
from parity.inputs.gguf_reader import GgufFile, Tensor, read_gguf

SHARD_NAME = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})(?P<suffix>.*)", re.DOTALL)
SHARD_COUNT = Keys.Split.LLM_KV_SPLIT_COUNT


def open_model(source: str | Path) -> GgufFile:
    """Open a whole model. One in shards has the path and the metadata of its first shard."""
    if str(source).startswith("hf:/"):  # Path collapses the two slashes
        return _open_from_hub(str(source))
    path = Path(source)
    return _with_other_shards(read_gguf(path), path.with_name)


def _open_from_hub(source: str) -> GgufFile:
    from huggingface_hub import parse_hf_uri  # slow to import, and seldom needed

    try:
        address = parse_hf_uri(re.sub("^hf:/+", "hf://", source))
    except ValueError as error:
        raise ParityError(f"cannot read the address ({error}); write hf://ORG/REPO/FILE.gguf") from error
    if source.endswith("/") or not address.path_in_repo or address.type == "bucket":
        raise ParityError(f"{source} names no file of a repository; write hf://ORG/REPO/FILE.gguf")
    file = PurePosixPath(address.path_in_repo)

    def fetch(name: str) -> Path:
        return _download(address.type, address.id, address.revision, str(file.parent / name))

    return _with_other_shards(read_gguf(fetch(file.name)), fetch)


def _download(kind: str, repo: str, revision: str | None, file: str) -> Path:
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(repo, file, repo_type=kind, revision=revision))
    except Exception as error:  # the HTTP library, and so its errors, differ between releases
        causes = (  # subclasses come before their bases
            (errors.GatedRepoError, "the repository is gated; accept its terms and set HF_TOKEN"),
            (errors.RepositoryNotFoundError, "no such repository; check the name, or set HF_TOKEN"),
            (errors.RevisionNotFoundError, f"no revision {revision!r}; check the name"),
            (errors.LocalEntryNotFoundError, "it is not cached and the Hub is out of reach; go online"),
            (errors.EntryNotFoundError, "the repository has no such file; check the name"),
        )
        cause = next((text for kind, text in causes if isinstance(error, kind)), str(error))
        raise ParityError(f"cannot fetch hf://{repo}/{file}: {cause}") from error


def _with_other_shards(named: GgufFile, locate: Callable[[str], Path]) -> GgufFile:
    """The whole model of which `named` is a shard, or `named` if it is not split. `locate` finds a shard by its file
    name."""
    count = named.metadata.get(SHARD_COUNT, 0)
    if not isinstance(count, int):
        raise ParityError(f"{named.path}: {SHARD_COUNT} is not an integer; split the model again")
    if count <= 1:  # a merged model keeps the key, as 0
        return named
    name = SHARD_NAME.fullmatch(named.path.name)
    if name is None or int(name["count"]) != count:
        raise ParityError(
            f"{named.path} is one of {count} shards, but its name does not lead to the others; "
            f"name them like MODEL-00001-of-{count:05}.gguf"
        )
    shards = []
    for index in range(count):
        path = locate(f"{name['stem']}-{index + 1:05}-of-{count:05}{name['suffix']}")
        if not path.exists():
            raise ParityError(f"shard {index + 1} of {count} is missing: {path}; put it beside the others")
        shard = named if path == named.path else read_gguf(path)
        if (shard.metadata.get(Keys.Split.LLM_KV_SPLIT_NO), shard.metadata.get(SHARD_COUNT)) != (
            index,
            count,
        ):
            raise ParityError(f"{path} is not shard {index + 1} of {count}, despite its name; fetch it again")
        shards.append(shard)
    return _join(shards)


def _join(shards: list[GgufFile]) -> GgufFile:
    first, fix = shards[0], "take all shards from one split of one model"
    tensors: dict[str, Tensor] = {}
    for shard in shards:
        if repeated := [name for name in shard.tensors if name in tensors]:
            raise ParityError(f"{shard.path} repeats tensor {repeated[0]!r} of an earlier shard; {fix}")
        tensors.update(shard.tensors)
    left_out = tuple(tensor for shard in shards for tensor in shard.left_out)
    found = len(tensors) + len(left_out)
    declared = first.metadata.get(Keys.Split.LLM_KV_SPLIT_TENSORS_COUNT, found)
    if declared != found:
        raise ParityError(f"{first.path} declares {declared} tensors, but the shards hold {found}; {fix}")
    return GgufFile(first.path, first.metadata, tensors, left_out)
