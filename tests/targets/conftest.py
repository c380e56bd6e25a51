from tests.support.direct import meter, provider  # noqa: F401
