"""The nodes on which a backend is tested: each op's samples, in each layout."""
