"""Train the HsVT spiking detector, export it to ONNX and NIR, and co-simulate it.

Each command of `hsvt` is one function here. They are imported on first use, because torch takes
seconds to load and several of them never need it.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
