"""The peers' pinned versions, and a virtual environment for each. Nothing here imports a peer."""

import shutil
import subprocess
import sys
import venv
from dataclasses import dataclass, field
from pathlib import Path

_OPENAI = "openai[aiohttp]==3.76.1"


@dataclass(frozen=True)
class Peer:
    title: str
    driver: str
    requirements: tuple[str, ...]
    env: dict[str, str] = field(default_factory=dict)


PEERS = {
    "ragas": Peer(
        "Ragas 0.4.3",
        "with_ragas.py",
        # Ragas cannot be imported beside a later langchain-community.
        ("ragas==0.4.3", "langchain-community==0.4.1", "instructor==1.18.0", _OPENAI),
        {"RAGAS_DO_NOT_TRACK": "true", "TQDM_DISABLE": "1"},
    ),
    "inspect": Peer("Inspect 0.3.298", "with_inspect.py", ("inspect-ai==0.3.298", _OPENAI)),
    "pydantic-evals": Peer(
        "pydantic-evals 2.82.0",
        "with_pydantic_evals.py",
        ("pydantic-evals==2.82.0", "pydantic-ai-slim[openai]==2.82.0", "numpy==2.4.6", _OPENAI),
        {"PYDANTIC_AI_NO_BANNER": "1"},
    ),
}


def python_of(name: str, cache: Path) -> Path:
    return cache / name / "bin" / "python"


def install(name: str, cache: Path) -> None:
    peer, python, receipt = PEERS[name], python_of(name, cache), cache / name / "installed.txt"
    wanted = "\n".join((sys.version, *peer.requirements))
    if receipt.exists() and receipt.read_text() == wanted:
        return
    print(f"Installing {peer.title}", file=sys.stderr)
    uv = shutil.which("uv")
    venv.create(cache / name, clear=True, symlinks=True, with_pip=not uv)
    installer = [uv, "pip", "install", "-p", python] if uv else [python, "-m", "pip", "install"]
    if subprocess.call([*installer, "--quiet", *peer.requirements], stdout=sys.stderr):
        sys.exit(f"{peer.title} could not be installed.")
    receipt.write_text(wanted)
