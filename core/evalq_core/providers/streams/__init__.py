"""Replies that come as a stream: their events, and the forms that those take."""
