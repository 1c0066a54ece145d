"""The chunked linear driver, which the fused output layers share."""
