"""The work in Ragas, with job.py's settings and these:

- `@experiment` and `metrics.collections`, which replace the deprecated `evaluate()`;
- results kept in memory, and analytics off;
- a rubric for relevance, as it takes one call where `AnswerRelevancy` takes several;
- its embedder called directly, as `SemanticSimilarity` blocks the event loop for two requests;
- a semaphore, as an experiment has no limit of its own on calls in flight.
"""

import asyncio

from job import JOB, cosine, http_client, read_cases, report, summary_of
from openai import AsyncOpenAI
from ragas import Dataset, experiment
from ragas.embeddings import OpenAIEmbeddings
from ragas.llms import llm_factory
from ragas.metrics.collections import DomainSpecificRubrics

RUBRIC = {
    "score1_description": "The response is about something else.",
    "score3_description": "The response answers a part of the question, or has padding.",
    "score5_description": "The response answers all of the question directly, and nothing else.",
}


async def main():
    client = AsyncOpenAI(http_client=http_client())
    relevance = DomainSpecificRubrics(llm=llm_factory(JOB.model, client=client), rubrics=RUBRIC)
    embedder = OpenAIEmbeddings(client=client, model=JOB.embedder)
    slots = asyncio.Semaphore(JOB.slots)

    @experiment()
    async def score(case):
        messages = [
            {"role": "system", "content": JOB.system},
            {"role": "user", "content": case["input"]},
        ]
        async with slots:
            reply = await client.chat.completions.create(model=JOB.model, messages=messages)
            answer = reply.choices[0].message.content
            verdict = await relevance.ascore(user_input=case["input"], response=answer)
            vectors = await embedder.aembed_texts([answer, case["expected"]])
        return {"answer": answer, "relevance": verdict.value, "similarity": cosine(*vectors)}

    async with client:
        rows = await score.arun(Dataset(name="speed", backend="inmemory", data=read_cases()))
    report(**{name: summary_of(row[name] for row in rows) for name in ("relevance", "similarity")})


asyncio.run(main())
