"""Turning the vectors of a text's tokens into one, as the model's authors meant."""

from collections.abc import Callable

from evalq_core.errors import RunBlocked
from evalq_core.providers.local.files import ModelFiles
from evalq_core.providers.local.network import Floats

Pooling = Callable[[Floats], Floats]

_POOLINGS: dict[str, Pooling] = {
    "mean": lambda tokens: tokens.mean(axis=0),
    # It differs from the mean in length alone, and embeddings are normalised.
    "mean_sqrt_len": lambda tokens: tokens.mean(axis=0),
    "cls": lambda tokens: tokens[0].copy(),
    "max": lambda tokens: tokens.max(axis=0),
    "lasttoken": lambda tokens: tokens[-1].copy(),
}
_PLAIN_MODULES = ("Transformer", "Pooling", "Normalize")


def pooling_of(files: ModelFiles) -> Pooling:
    """The pooling that the sentence-transformers settings name, or else the mean."""
    config = files.read("1_Pooling/config.json")
    flags = [name for name, on in config.items() if name.startswith("pooling_mode_") and on]
    stated = config.get("pooling_mode") or [flag.removeprefix("pooling_mode_") for flag in flags]
    mode = "+".join(stated) if isinstance(stated, list) else str(stated)
    mode = mode.removesuffix("_tokens").removesuffix("_token") or "mean"
    modules = [str(module.get("type")) for module in files.read("modules.json", list)]
    unknown = [module for module in modules if not module.endswith(_PLAIN_MODULES)]
    if mode not in _POOLINGS:
        unknown.append(f"{mode} pooling")
    if unknown:
        raise RunBlocked(
            f"{files.folder} needs {', '.join(unknown)}, which its ONNX graph leaves out. Export "
            "it with `optimum-cli export onnx --library-name sentence_transformers`, or choose "
            "another model."
        )
    return _POOLINGS[mode]
