"""The HTTP API, the DICOM listener and the case history, all built on `Client`."""
