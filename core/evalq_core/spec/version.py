"""A version that is given by hand, in place of the hash of the user's code."""

from typing import Annotated

from pydantic import AfterValidator, Field


def _has_no_plus(version: str) -> str:
    if "+" in version:  # It parts the two hashes of a version that is worked out.
        raise ValueError("cannot hold a `+`. Write a `-` in its place.")
    return version


Version = Annotated[str, Field(min_length=1, max_length=64), AfterValidator(_has_no_plus)]
