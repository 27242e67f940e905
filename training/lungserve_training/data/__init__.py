"""Labelled datasets: manifests, patient-level splits and near-duplicate detection."""
