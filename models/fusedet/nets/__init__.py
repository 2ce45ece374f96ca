"""The networks: streams, fusions, and the two detectors built from them."""
