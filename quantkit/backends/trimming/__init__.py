"""Exact rewrites that leave a model less to compute. They are planned here, and each backend writes them."""
