"""A model's tokenizer, set never to cut or pad."""

from dataclasses import dataclass

from evalq_core.errors import RunBlocked
from evalq_core.jsontext import well_formed
from evalq_core.providers.local.files import ModelFiles
from evalq_core.providers.local.once import Once

_FEWEST_TOKENS = 16


@dataclass(frozen=True, slots=True)
class Tokens:
    """One input of a model, with its special tokens."""

    ids: list[int]
    type_ids: list[int]

    def __len__(self) -> int:
        return len(self.ids)


class Tokenizer:
    def __init__(self, files: ModelFiles) -> None:
        import tokenizers

        path = files.folder / "tokenizer.json"
        try:
            editable = tokenizers.Tokenizer.from_file(path)
            editable.padding = None
            editable.truncation = None
            self._compiled = editable.compile()
        except (OSError, ValueError) as error:
            raise RunBlocked(f"{path} cannot be read ({error}). Fetch the model again.") from None
        self.limit = files.token_limit()
        if self.limit < _FEWEST_TOKENS:
            raise RunBlocked(f"{files.folder} states a limit of only {self.limit} tokens. Fix it.")
        self.pair_room = self.limit - len(self.pair("", ""))
        bare, framed = self._bare("a"), self._compiled.encode("a").ids
        start = next(at for at in range(len(framed)) if framed[at : at + len(bare)] == bare)
        self._opening, self._closing = framed[:start], framed[start + len(bare) :]

    def count(self, text: str) -> int:
        return len(self._bare(text))

    def pieces(self, text: str) -> list[Tokens]:
        """The whole text, as the fewest inputs that fit, all about as long."""
        ids = self._bare(text)
        room = self.limit - len(self._opening) - len(self._closing)
        count = max(1, -(-len(ids) // room))
        pieces = (ids[len(ids) * n // count : len(ids) * (n + 1) // count] for n in range(count))
        framed = (self._opening + piece + self._closing for piece in pieces)
        return [Tokens(piece, [0] * len(piece)) for piece in framed]

    def pair(self, first: str, second: str) -> Tokens:
        encoding = self._compiled.encode(
            (well_formed(first), well_formed(second)), encode_special_tokens=True
        )
        return Tokens(encoding.ids, encoding.type_ids)

    def _bare(self, text: str) -> list[int]:
        return self._compiled.encode(
            well_formed(text), add_special_tokens=False, encode_special_tokens=True
        ).ids


tokenizer_of = Once(Tokenizer)
