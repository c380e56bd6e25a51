import pytest
import yaml
from jsonschema import Draft7Validator

from evalq_core.loading.json_schema import benchmark_schema
from tests.support.manual import PAGES, ROOT, blocks

PUBLISHED = "docs/benchmark.schema.json"


@pytest.fixture(scope="module")
def validator():
    Draft7Validator.check_schema(schema := benchmark_schema())
    return Draft7Validator(schema)


def faults(validator, text):
    settings = {"dataset": "cases.jsonl"} | yaml.safe_load(text)
    return [error.message for error in validator.iter_errors(settings)]


def test_the_published_copy_is_fresh(evalq):
    is_fresh = (ROOT / PUBLISHED).read_text() == evalq("schema").out
    assert is_fresh, f"It is stale. Run: evalq schema > {PUBLISHED}"


def test_it_accepts_the_examples_and_the_manuals_files(validator):
    files = [*ROOT.glob("examples/**/*.yaml"), *ROOT.glob("tests/releases/*/project/*.yaml")]
    texts = [file.read_text(encoding="utf-8") for file in files] + [
        block
        for page in PAGES
        for block in blocks(page, "yaml")
        if block.startswith("# part of a benchmark file") or not block.startswith("#")
    ]
    assert len(texts) > 20
    assert [fault for text in texts for fault in faults(validator, text)] == []


@pytest.mark.parametrize(
    "text",
    [
        "{prompt_version: 2, gate: , slices: topic, environments: [staging], metrics: none}",
        "targets: [gpt-5.6-terra, 'https://example.com', {url: 'http://a', method: get}]",
        "metrics: [{relevance: }, {regex: {kind: contains, text: a}}, {python: 'a:b', any: 1}]",
    ],
)
def test_it_accepts_shorthands(validator, text):
    assert faults(validator, text) == []


@pytest.mark.parametrize(
    "text",
    [
        "metric: [relevance]",
        "code_root: .",
        "repeats: 0",
        "target: {url: 'http://a', temperature: 0}",
        "judge: {model: a, temprature: 0}",
        "metrics: [{name: tone, kind: rubric, critera: Polite}]",
        "metrics: [{relevance: {smple: 0.2}}]",
        "gate: {relevance: {minimum: 0.8}}",
    ],
)
def test_it_marks_mistakes(validator, text):
    assert faults(validator, text)
