"""The backend that writes SavedModels and StableHLO."""
