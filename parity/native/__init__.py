"""Building, loading and calling native libraries, always in worker processes."""
