"""HsVT in snnTorch. Feature maps are channels-last, (frames, height, width, channels), up to the neck."""
