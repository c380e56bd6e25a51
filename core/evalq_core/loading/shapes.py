"""What the spec's models expect at a given key, read from their annotations."""

from collections.abc import Mapping
from dataclasses import dataclass
from inspect import get_annotations
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel, Tag


@dataclass(frozen=True)
class Unquoted:
    """A bare number or boolean in a file. `1.10` is text for a label and a number for a limit."""

    text: str
    value: bool | int | float


@dataclass(frozen=True)
class Shape:
    """The types that are allowed in one place, with unions spread out. None at all: anything."""

    types: tuple[Any, ...]
    tags: Mapping[str, Any]

    @classmethod
    def of(cls, *annotations: Any) -> "Shape":
        types: list[Any] = []
        tags: dict[str, Any] = {}
        waiting = list(annotations)
        while waiting:
            annotation = waiting.pop(0)
            origin, arguments = get_origin(annotation), get_args(annotation)
            if origin is Annotated:
                waiting.append(arguments[0])
                tags |= {note.tag: arguments[0] for note in arguments if isinstance(note, Tag)}
            elif origin in (Union, UnionType):
                waiting.extend(arguments)
            elif origin is Literal:
                types.extend(type(choice) for choice in arguments)
            else:
                types.append(annotation)
        return cls(tuple(types), tags)

    @property
    def keys(self) -> list[str]:
        models = [each for each in self.types if _is_model(each)]
        return [f.alias or name for model in models for name, f in model.model_fields.items()]

    def under(self, key: object) -> "Shape":
        return Shape.of(*(found for each in self.types for found in _member_types(each, key)))

    def settle(self, value: Any) -> Any:
        """The value with each `Unquoted` in it turned into what its place expects."""
        if isinstance(value, Unquoted):
            wants_text = str in self.types and not {int, float, bool, Any} & set(self.types)
            return value.text if wants_text else value.value
        if isinstance(value, Mapping):
            return {key: self.under(key).settle(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.under(at).settle(item) for at, item in enumerate(value)]
        return value


def _is_model(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, BaseModel)


def _member_types(annotation: Any, key: object) -> list[Any]:
    if not _is_model(annotation):
        return [each for each in get_args(annotation) if each is not Ellipsis][-1:]
    for name, field in annotation.model_fields.items():
        if key == (field.alias or name):
            return [field.annotation]
    return list(get_args(get_annotations(annotation).get("__pydantic_extra__"))[-1:])
