"""What every peer's driver shares. A driver runs in its peer's environment, without evalq.

Every peer gets these advantages:
- one async OpenAI client, on the aiohttp transport that the SDK recommends for concurrency;
- Chat Completions, which costs the SDK less CPU than the Responses API that evalq calls;
- one embeddings request a case, for both of its texts;
- no cache, no progress display and no printed report.
"""

import json
import sys
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import numpy as np
import openai

JOB = SimpleNamespace(**json.loads(sys.argv[1]))
QUESTION = "Does the answer address the question directly and completely, with nothing unasked-for?"


def read_cases():
    return [json.loads(line) for line in Path(JOB.dataset).read_text().splitlines()]


def http_client():
    return openai.DefaultAsyncHttpxClient() if JOB.stock_http else openai.DefaultAioHttpClient()


def cosine(first, second):
    first, second = np.asarray(first), np.asarray(second)
    return float(first @ second / (np.linalg.norm(first) * np.linalg.norm(second)))


def summary_of(values):
    finite = [value for value in values if np.isfinite(value)]
    return {"scored": len(finite), "mean": fmean(finite) if finite else None}


def report(**scores):
    """Prints the counts and means in the shape of `evalq run --json`."""
    print(json.dumps({"scores": scores}))
