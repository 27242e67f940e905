"""Decoders for every format except DICOM."""
