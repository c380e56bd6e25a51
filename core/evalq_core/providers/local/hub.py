"""Fetching a model from the Hugging Face hub, or from its cache on disk."""

import os
import sys
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from pathlib import Path

import httpx2

from evalq_core.errors import RunBlocked

_FOLDER_HINT = "A folder is named local/./relative/path or local//absolute/path."


def download(repository: str, files: Sequence[str]) -> Path:
    """A folder with those of the files that exist. Once they are cached, the hub is not asked."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from huggingface_hub import constants, errors, snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    # The variable comes too late if the user's own code has already imported the library.
    constants.HF_HUB_DISABLE_TELEMETRY = True
    try:
        with suppress(errors.LocalEntryNotFoundError):
            cached = Path(
                snapshot_download(repository, allow_patterns=list(files), local_files_only=True)
            )
            # Another program may have cached the repository without its ONNX weights.
            if any(cached.rglob("model.onnx")):
                return cached
        # A bar would break a worker's log, which is one JSON object a line.
        with nullcontext() if sys.stderr.isatty() else disable_progress_bars():
            return Path(snapshot_download(repository, allow_patterns=list(files)))
    except errors.HFValidationError:
        raise RunBlocked(
            f"local/{repository} is neither a folder nor a repository's name, "
            f"such as local/Xenova/all-MiniLM-L6-v2. {_FOLDER_HINT}"
        ) from None
    except errors.RepositoryNotFoundError:
        raise RunBlocked(
            f"The Hugging Face hub has no public repository {repository}. Check the name, "
            f"or set HF_TOKEN if it is private or gated. {_FOLDER_HINT}"
        ) from None
    except (OSError, httpx2.HTTPError, errors.XetDownloadError) as error:
        # The library's own message may hold a signed URL or a proxy's password.
        raise RunBlocked(
            f"{repository} could not be downloaded from the Hugging Face hub "
            f"({type(error.__cause__ or error).__name__}). Check the name, the network, "
            f"HF_HUB_OFFLINE and the disk, or copy the model to a folder. {_FOLDER_HINT}"
        ) from None
