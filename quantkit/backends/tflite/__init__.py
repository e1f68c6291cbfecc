"""The backend that writes TFLite files."""
