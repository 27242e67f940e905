"""Datasets, recipes, networks, training and evaluation."""
