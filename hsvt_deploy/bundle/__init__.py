"""The bundle: a folder that says everything needed to run the detector."""
