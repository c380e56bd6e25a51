"""One page of a long list."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Paging:
    """A place in a paged list. `page` counts from 1."""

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
        """The page asked for, or the last one if that page has since gone."""
        return cls(max(1, min(page, -(-total // size))), size, total)
