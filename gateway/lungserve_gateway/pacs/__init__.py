"""A DICOM node: a Storage SCP receives studies, and a Storage SCU sends their results back."""
