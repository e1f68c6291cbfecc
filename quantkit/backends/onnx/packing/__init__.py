"""Runs the layers that work token by token on the real tokens of a padded batch alone."""
