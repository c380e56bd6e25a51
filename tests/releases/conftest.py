import pytest

from tests.releases.record import reply
from tests.releases.stored import RELEASES, Release


@pytest.fixture(params=RELEASES, ids=lambda home: home.name)
def release(request, tmp_path, provider):
    provider.script = reply
    return Release(request.param, tmp_path, provider.base_url)
