"""Views of results: terminal, JSON, JUnit, Markdown and HTML."""
