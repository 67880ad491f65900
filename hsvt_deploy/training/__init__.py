"""Training: loss, sampling, augmentation and the loop."""
