import json

from tests.support.stored import store_run


def test_a_case_is_downloaded_as_a_datasets_line(visit):
    page, database = visit()
    run = store_run(database, {"m": [0.25]}, rows=[{"id": "a/b", "input": "q", "output": "no"}])
    page.goto(f"/runs/{run.id}/case?id=a%2Fb")
    with page.expect_download() as download:
        page.get_by_role("link", name="Download as a test case").click()
    line = json.loads(download.value.path().read_text())
    assert (line["id"], line["input"], line["output"]) == ("a/b", "q", "no")
    assert "expected" not in line
