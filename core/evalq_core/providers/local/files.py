"""Where a local model's files are, and what they say about it."""

import hashlib
import json
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from evalq_core.errors import RunBlocked
from evalq_core.jsontext import digest
from evalq_core.providers.local.once import Once
from evalq_core.spec.model import LOCAL_PREFIX, ModelSpec

_WEIGHTS = ("onnx/model.onnx", "model.onnx")
_FILES = (
    *(name + suffix for name in _WEIGHTS for suffix in ("", "_data", ".data")),
    "tokenizer.json",
    "tokenizer_config.json",
    "config.json",
    "modules.json",
    "sentence_bert_config.json",
    "1_Pooling/config.json",
)
_LIBRARIES = ("onnxruntime", "tokenizers", "huggingface_hub")
_USUAL_TOKEN_LIMIT = 512
# Attention needs memory by the square of the length, whatever a model says that it can read.
_HIGHEST_TOKEN_LIMIT = 2048
# ONNX copies of these models leave out sentence_bert_config.json, which holds the limit.
_ORIGINAL_LIMITS = {
    "all-MiniLM-L6-v2": 256,
    "all-MiniLM-L12-v2": 128,
    "all-mpnet-base-v2": 384,
    "paraphrase-MiniLM-L6-v2": 128,
    "paraphrase-multilingual-MiniLM-L12-v2": 128,
    "paraphrase-multilingual-mpnet-base-v2": 128,
}


@dataclass(frozen=True, slots=True)
class ModelFiles:
    """A local model's files. `identity` changes with the weights, the tokenizer or a setting."""

    folder: Path
    weights: Path
    identity: str

    def read(self, name: str, kind: type = dict) -> Any:
        """One of the model's JSON files, empty if it has none of that name."""
        path = self.folder / name
        try:
            content = json.loads(path.read_bytes())
        except FileNotFoundError:
            return kind()
        except (OSError, ValueError) as error:
            raise RunBlocked(f"{path} cannot be read ({error}). Fetch the model again.") from None
        if not isinstance(content, kind):
            raise RunBlocked(f"{path} is not a model's {name}. Fetch the model again.")
        return content

    def token_limit(self) -> int:
        """The longest sequence that the model reads, with its special tokens."""
        config = self.read("config.json")
        positions = config.get("max_position_embeddings")
        if isinstance(positions, int) and positions % 64 == 2:
            positions -= 2  # RoBERTa and its kin count two positions that no token can use.
        original = str(config.get("_name_or_path")).rstrip("/").rpartition("/")[2]
        stated = (
            positions,
            self.read("sentence_bert_config.json").get(
                "max_seq_length", _ORIGINAL_LIMITS.get(original)
            ),
            self.read("tokenizer_config.json").get("model_max_length"),
        )
        # A tokenizer that knows no limit states 1e30.
        limits = [limit for limit in stated if isinstance(limit, int) and 0 < limit < 10**9]
        return min(min(limits, default=_USUAL_TOKEN_LIMIT), _HIGHEST_TOKEN_LIMIT)


def model_files(spec: ModelSpec) -> ModelFiles:
    """Finds the model, and downloads it if need be. Raises RunBlocked."""
    if not spec.is_local:
        raise RunBlocked(f"{spec.model} is not a local model. Their names start with local/.")
    source = spec.model.removeprefix(LOCAL_PREFIX)
    path = Path(source)
    if source.startswith("~/"):
        return _find(path.expanduser())
    if path.is_absolute() or source.startswith(".") or (source and path.is_dir()):
        return _find(path.absolute())
    return _find(source)


@Once
def _find(source: Path | str) -> ModelFiles:
    if missing := [name for name in _LIBRARIES if find_spec(name) is None]:
        raise RunBlocked(
            f"Local models need {', '.join(missing)}, from the `local` extra. "
            "From evalq's folder: pip install '.[local]'"
        )
    if isinstance(source, str):
        from evalq_core.providers.local.hub import download

        folder = download(source, _FILES)
        commit = folder.name
        return ModelFiles(folder, _weights_in(folder, source), commit)
    if not source.is_dir():
        raise RunBlocked(
            f"There is no model folder {source}. Name the folder that holds tokenizer.json; "
            "every worker needs it at that path."
        )
    return ModelFiles(source, _weights_in(source, str(source)), _hash_of(source))


def _weights_in(folder: Path, source: str) -> Path:
    weights = next((folder / name for name in _WEIGHTS if (folder / name).is_file()), None)
    if weights and (folder / "tokenizer.json").is_file():
        return weights
    lacking = "tokenizer.json" if weights else f"ONNX weights ({' or '.join(_WEIGHTS)})"
    raise RunBlocked(
        f"{source} has no {lacking}. Choose a model that has, or export this one: in another "
        "virtual environment, `pip install 'optimum-onnx[onnxruntime]' sentence-transformers` and "
        f"`optimum-cli export onnx --model {source} --task TASK exported`, where TASK is "
        "feature-extraction for an embedder and text-classification for an NLI model. "
        "Then name that folder, as in `--nli local/./exported`, or with --embedder or --judge."
    )


def _hash_of(folder: Path) -> str:
    """By content: a fine-tuned model has its parent's size, and copying loses dates."""
    hashes = {}
    for name in _FILES:
        try:
            with (folder / name).open("rb") as file:
                hashes[name] = hashlib.file_digest(file, "sha256").hexdigest()
        except FileNotFoundError:
            continue
        except OSError as error:
            raise RunBlocked(f"{folder / name} cannot be read: {error.strerror}.") from None
    return digest(hashes)
