"""The tables of the runtimes that quantkit writes for."""
