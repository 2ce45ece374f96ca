"""Using a trained detector: prediction on images and video, and export to ONNX."""
