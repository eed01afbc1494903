"""The trainer behind `jaxdsa train`."""

from jaxdsa._src.training.batches import Batch
from jaxdsa._src.training.config import Config
from jaxdsa._src.training.objectives.loss import Loss
from jaxdsa._src.training.objectives.next_token import next_token
from jaxdsa._src.training.reports.reporter import ProgressBar, Reporter
from jaxdsa._src.training.trainer import Result, train

__all__ = ["Batch", "Config", "Loss", "ProgressBar", "Reporter", "Result", "next_token", "train"]
