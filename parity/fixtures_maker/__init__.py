"""Remakes the files in fixtures/ from a public model, with the pinned llama.cpp."""
