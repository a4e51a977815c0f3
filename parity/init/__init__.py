"""`parity init`: drafts a manifest from a library's exports, without loading it."""
