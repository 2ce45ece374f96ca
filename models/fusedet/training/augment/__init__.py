"""Augmentation of a whole step on its device: `draw` decides where each frame goes, and `warp` puts it there."""
