"""Simulators of NIR graphs, and the co-simulation that runs them in step with ONNX Runtime."""
