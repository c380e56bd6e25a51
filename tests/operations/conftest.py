import shutil

import pytest


@pytest.fixture
def program():
    def find(name):
        return shutil.which(name) or pytest.skip(f"{name} is not on PATH; conda-forge has it")

    return find
