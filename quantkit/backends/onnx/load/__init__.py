"""Opens and checks a user's model."""
