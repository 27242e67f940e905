"""DICOM headers, pixel data and display transforms."""
