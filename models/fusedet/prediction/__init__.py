"""Running a trained detector on images and video."""
