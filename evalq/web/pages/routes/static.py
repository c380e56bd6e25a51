"""The stylesheet, the script and the icon."""

from fastapi import APIRouter, HTTPException, Response

from evalq.web.pages.rendering import STATIC

_TYPES = {"evalq.css": "text/css", "evalq.js": "text/javascript", "icon.svg": "image/svg+xml"}
# Their addresses carry a hash of their contents.
_KEPT = {"Cache-Control": "public, max-age=31536000, immutable"}

router = APIRouter()


@router.get("/static/{name}")
def static_file(name: str) -> Response:
    if name not in _TYPES:
        raise HTTPException(404)
    return Response((STATIC / name).read_bytes(), headers=_KEPT, media_type=_TYPES[name])
