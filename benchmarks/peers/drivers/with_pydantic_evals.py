"""The work in pydantic-evals, with job.py's settings and these:

- the answer from `direct.model_request`, which is lighter than an `Agent`;
- `LLMJudge` for relevance, with native structured output, and no Logfire;
- an evaluator on Pydantic AI's `Embedder`, as there is none for similarity;
- a semaphore, as `max_concurrency` counts cases, and a case's evaluators run side by side.
"""

import asyncio
from dataclasses import dataclass

from job import JOB, QUESTION, cosine, http_client, read_cases, report, summary_of
from openai import AsyncOpenAI
from pydantic_ai import Embedder, ModelRequest, SystemPromptPart, UserPromptPart
from pydantic_ai.direct import model_request
from pydantic_ai.embeddings.openai import OpenAIEmbeddingModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from pydantic_evals import Case, Dataset
from pydantic_evals.evaluators import Evaluator, LLMJudge

client = AsyncOpenAI(http_client=http_client())
provider = OpenAIProvider(openai_client=client)
native = {"default_structured_output_mode": "native"}
model = OpenAIChatModel(JOB.model, provider=provider, profile=native)
embedder = Embedder(OpenAIEmbeddingModel(JOB.embedder, provider=provider))
slots = asyncio.Semaphore(JOB.slots)


async def answer(question):
    request = ModelRequest([SystemPromptPart(JOB.system), UserPromptPart(question)])
    async with slots:
        return (await model_request(model, [request])).text


@dataclass
class Relevance(LLMJudge):
    async def evaluate(self, ctx):
        async with slots:
            return await super().evaluate(ctx)


@dataclass
class Similarity(Evaluator):
    async def evaluate(self, ctx):
        async with slots:
            result = await embedder.embed_documents([ctx.output, ctx.expected_output])
        return {"similarity": cosine(*result.embeddings)}


async def main():
    cases = [
        Case(name=case["id"], inputs=case["input"], expected_output=case["expected"])
        for case in read_cases()
    ]
    named = {"evaluation_name": "relevance"}
    relevance = Relevance(QUESTION, model, include_input=True, score=named, assertion=False)
    dataset = Dataset(name="speed", cases=cases, evaluators=[relevance, Similarity()])
    async with client:
        result = await dataset.evaluate(answer, max_concurrency=JOB.slots, progress=False)

    def scores(name):
        return summary_of(case.scores[name].value for case in result.cases if name in case.scores)

    report(relevance=scores("relevance"), similarity=scores("similarity"))


asyncio.run(main())
