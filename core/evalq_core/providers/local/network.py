"""An ONNX graph on onnxruntime."""

import math
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evalq_core.errors import CaseFailed, RunBlocked
from evalq_core.providers.local.files import ModelFiles
from evalq_core.providers.local.tokenizer import Tokens

Floats = NDArray[np.float32]

CGROUP = Path("/sys/fs/cgroup")
_REQUIRED_INPUTS = {"input_ids", "attention_mask"}
_KNOWN_INPUTS = _REQUIRED_INPUTS | {"token_type_ids"}
_LOG_ONLY_FATAL_ERRORS = 4


class Network:
    """A loaded graph. It gives the first `preferred` output that it has, or else its first."""

    def __init__(self, files: ModelFiles, preferred: Sequence[str]) -> None:
        self._weights = files.weights
        self._session = _open(files)
        self._inputs = {
            each.name: np.int32 if each.type == "tensor(int32)" else np.int64
            for each in self._session.get_inputs()
        }
        if not _REQUIRED_INPUTS <= self._inputs.keys() <= _KNOWN_INPUTS:
            raise RunBlocked(
                f"{files.weights} takes {', '.join(self._inputs)}. Choose a text encoder that "
                "takes input_ids, attention_mask and at most token_type_ids."
            )
        outputs = [each.name for each in self._session.get_outputs()]
        self.output: str = next((name for name in preferred if name in outputs), outputs[0])

    def run(self, batch: Sequence[Tokens]) -> Floats:
        """One row for each input. Shorter inputs are padded on the right, and masked."""
        shape = len(batch), max(map(len, batch))
        arrays = {name: np.zeros(shape, np.int64) for name in _KNOWN_INPUTS}
        for row, tokens in enumerate(batch):
            arrays["input_ids"][row, : len(tokens)] = tokens.ids
            arrays["token_type_ids"][row, : len(tokens)] = tokens.type_ids
            arrays["attention_mask"][row, : len(tokens)] = 1
        feed = {name: arrays[name].astype(kind, copy=False) for name, kind in self._inputs.items()}
        try:
            (result,) = self._session.run([self.output], feed)
        except Exception as error:  # onnxruntime's errors have no base class of their own.
            raise CaseFailed(f"{self._weights} failed to run: {error}") from None
        return np.asarray(result, np.float32)

    def try_on(self, tokens: Tokens) -> Floats:
        """The output for one input. A graph that fails on it would fail on every case."""
        try:
            return self.run([tokens])
        except CaseFailed as error:
            raise RunBlocked(f"{error}. Export the model again, with dynamic shapes.") from None


def cores() -> int:
    """How many cores local models may use."""
    chosen = os.environ.get("OMP_NUM_THREADS", "")
    if chosen.isdecimal() and int(chosen) > 0:
        return int(chosen)
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(visible or 1, _cpu_quota() or visible or 1)


def _cpu_quota() -> int | None:
    """The cores that a container may use, under either version of cgroups. It sees them all."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):  # With no quota, the first word is `max` or -1.
            words = " ".join((CGROUP / name).read_text() for name in names).split()
            quota, period = map(int, words)
            if quota > 0:
                return math.ceil(quota / period)
    return None


def _open(files: ModelFiles) -> Any:
    # Read once, as the library starts.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _LOG_ONLY_FATAL_ERRORS
    options.intra_op_num_threads = cores()
    # Threads that spin between batches would take the CPU from the worker's other tasks.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    try:
        return onnxruntime.InferenceSession(files.weights, options, ["CPUExecutionProvider"])
    except Exception as error:
        raise RunBlocked(
            f"{files.weights} cannot be loaded ({error}). Fetch or export the model again."
        ) from None
