"""The model that plays the user."""

from typing import Self

from pydantic import Field, model_validator

from evalq_core.spec.model import ModelSpec


class UserSpec(ModelSpec):
    """A simulated user. `max_turns` is the most replies that the target gives in a conversation."""

    max_turns: int = Field(default=10, ge=1, le=100)

    @model_validator(mode="after")
    def _refuse_a_local_model(self) -> Self:
        if self.is_local:
            raise ValueError("local/ models embed and classify, and cannot play the user.")
        return self
