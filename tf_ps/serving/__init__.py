"""A trained model on its way to predictions: as an export, or as a copy that follows a job."""
