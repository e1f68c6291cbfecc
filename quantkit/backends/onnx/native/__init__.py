"""The format's own graph and file, as the other stages use them."""
