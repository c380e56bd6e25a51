"""One page of a long list."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Paging:
    """`page` counts from 1."""

    page: int
    size: int
    total: int

    @property
    def offset(self) -> int:
        return (self.page - 1) * self.size

    @property
    def end(self) -> int:
        return min(self.total, self.offset + self.size)

    @property
    def pages(self) -> int:
        return -(-self.total // self.size)

    @classmethod
    def nearest(cls, page: int, size: int, total: int) -> "Paging":
        """A link to a page that has since gone leads to the last."""
        return cls(max(1, min(page, -(-total // size))), size, total)
