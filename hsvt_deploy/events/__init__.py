"""Recordings, labels, histograms and datasets. Nothing here knows the model."""
