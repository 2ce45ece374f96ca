"""Multispectral detectors built on fusedops."""

from fusedet.data import open_dataset
from fusedet.nets.detector import Detector
from fusedet.nets.fusions import list_fusions, register_fusion
from fusedet.nets.weights import load_model, save_model
from fusedet.nets.zoo import create_model, list_models
from fusedet.prediction.notebook import predict
from fusedet.training.run import train

__all__ = [
    "Detector",
    "create_model",
    "list_fusions",
    "list_models",
    "load_model",
    "open_dataset",
    "predict",
    "register_fusion",
    "save_model",
    "train",
]
