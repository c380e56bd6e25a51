from tests.support.direct import call_context, provider  # noqa: F401
