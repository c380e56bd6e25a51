"""A help assistant that answers from a folder of documents, streams its reply and sends traces.

It knows nothing of evalq. `POST /chat` takes {"input": QUESTION}.
"""

import argparse
import json
import os
import re
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from openai import OpenAI
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

DOCUMENTS = Path(__file__).parent / "documents"
INSTRUCTIONS = "Answer in one sentence, from these passages alone. If they do not say, say so."
KIND = "openinference.span.kind"


def words_of(text):
    return set(re.findall(r"\w+", text.lower()))


class Assistant:
    def __init__(self, model, chunk_words, tracer):
        self.model, self.tracer, self.client = model, tracer, OpenAI()
        self.chunks = []
        for document in sorted(DOCUMENTS.glob("*.md")):
            for paragraph in document.read_text(encoding="utf-8").split("\n\n"):
                words = paragraph.split()
                starts = range(0, len(words), chunk_words)
                self.chunks += [" ".join(words[at : at + chunk_words]) for at in starts]
        self.frequency = Counter(word for chunk in self.chunks for word in words_of(chunk))

    def answer(self, question):
        """The reply's events: the passages, each piece of the answer, and the tokens used."""
        attributes = {KIND: "CHAIN", "input.value": question}
        with self.tracer.start_as_current_span("answer", attributes=attributes) as span:
            passages = self.search(question)
            yield {"context": passages}
            answer = ""
            for event in self.write(question, passages):
                answer += event.get("delta", "")
                yield event
            span.set_attribute("output.value", answer)
        yield {"done": True}

    def search(self, question):
        """The three chunks that share the most words with the question. Rare words count more."""

        def score(chunk):
            return sum(1 / self.frequency[word] for word in words_of(chunk) & words_of(question))

        with self.tracer.start_as_current_span("search", attributes={KIND: "RETRIEVER"}) as span:
            found = sorted(self.chunks, key=score, reverse=True)[:3]
            for at, chunk in enumerate(found):
                span.set_attribute(f"retrieval.documents.{at}.document.content", chunk)
            return found

    def write(self, question, passages):
        attributes = {KIND: "LLM", "llm.model_name": self.model}
        with self.tracer.start_as_current_span("write", attributes=attributes) as span:
            stream = self.client.chat.completions.create(
                model=self.model,
                messages=[
                    {"role": "system", "content": "\n\n".join([INSTRUCTIONS, *passages])},
                    {"role": "user", "content": question},
                ],
                stream=True,
                stream_options={"include_usage": True},
            )
            for piece in stream:
                if piece.choices and piece.choices[0].delta.content:
                    yield {"delta": piece.choices[0].delta.content}
                if usage := piece.usage:
                    asked, written = usage.prompt_tokens, usage.completion_tokens
                    span.set_attribute("llm.token_count.prompt", asked)
                    span.set_attribute("llm.token_count.completion", written)
                    tokens = {"input_tokens": asked, "output_tokens": written}
                    yield {"usage": tokens | {"model": self.model}}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        question = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["input"]
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for event in self.server.assistant.answer(question):
            data = f"data: {json.dumps(event)}\n\n".encode()
            self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
        self.wfile.write(b"0\r\n\r\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8080)
    parser.add_argument("--model", default="gpt-5.6-terra")
    parser.add_argument("--chunk-words", type=int, default=100)
    options = parser.parse_args()

    tracing = TracerProvider(resource=Resource.create({"service.name": "help-assistant"}))
    if os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT"):
        tracing.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))

    server = ThreadingHTTPServer(("127.0.0.1", options.port), Handler)
    server.assistant = Assistant(options.model, options.chunk_words, tracing.get_tracer(__name__))
    print(f"Listening on http://127.0.0.1:{server.server_port}", flush=True)
    with suppress(KeyboardInterrupt):
        server.serve_forever()


if __name__ == "__main__":
    main()
