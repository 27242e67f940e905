"""Renderings of a prediction: heat maps, CSV, display names and DICOM objects."""
