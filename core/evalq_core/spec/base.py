"""What every part of a benchmark's description shares."""

from pydantic import BaseModel, ConfigDict


class Spec(BaseModel):
    """An immutable group of settings, which refuses a misspelt key."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        defer_build=True,
    )
