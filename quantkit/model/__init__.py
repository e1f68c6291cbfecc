"""The vocabulary that the engine and the backends share. It knows no model format."""
