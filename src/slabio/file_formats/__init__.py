"""One module or folder a format. Each says where the bytes are; the engine moves them."""
