"""Scorers without a server: `record` drafts and true continuations once, then `score` in seconds."""
