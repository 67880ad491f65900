"""The compiled parts of `native`: event-driven synapses, and fused forms of the ANN partitions."""
