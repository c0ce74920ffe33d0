"""The held-out images that a model gets most wrong, with heat maps, for the report."""

import numpy as np

from ..data.dataset import ImageSet
from ..data.loader import Loader
from ..utils.evaluation.predictions import Predictions
from ..utils.report.classification import Mistake, worst_rows
from .gradcam import gradcam
from .network import Network


def find_mistakes(
    model: Network, images: ImageSet, loader: Loader, predictions: Predictions
) -> list[Mistake]:
    found = []
    for at in worst_rows(predictions):
        row = images.ids.index(predictions.ids[at])
        image = loader.images(np.array([row]))
        heat = gradcam(model, image, loader.runtime.send(predictions.decisions[[at]]))
        pictures = image[0].permute(1, 2, 0).cpu().numpy(), heat[0].cpu().numpy()
        probabilities = predictions.task.values(predictions.logits[[at]])[0]
        found.append(Mistake(predictions.ids[at], images.targets[row], probabilities, *pictures))
    return found
