"""What every part of a benchmark's description shares."""

from pydantic import BaseModel, ConfigDict


class Spec(BaseModel):
    """Immutable, and strict about keys: a misspelt setting must not be ignored."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        defer_build=True,
    )
