"""Reads users' samples and checks them against the model."""
