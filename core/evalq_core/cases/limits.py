"""How large a dataset may be. Past these, it is refused before it can exhaust the machine."""

MAX_CASES = 1_000_000
MAX_CASE_CHARACTERS = 10_000_000
MAX_NESTING = 64
MAX_ID_CHARACTERS = 200
MAX_COLUMNS = 2_000

# JSON documents and workbooks are read whole; the other formats are streamed.
MAX_DOCUMENT_BYTES = 500_000_000
MAX_UNPACKED_BYTES = 1_000_000_000
MAX_SHEET_CELLS = 20_000_000

TOO_MANY = f"a dataset may have {MAX_CASES:,} cases at most. Split it."
TOO_LARGE = f"a case may hold {MAX_CASE_CHARACTERS:,} characters at most. Shorten or split it."
TOO_DEEP = f"values may be nested {MAX_NESTING} levels deep at most. Flatten this one."
