"""The held-out images that a model gets most wrong, with heat maps, for the report."""

import numpy as np

from ..data.dataset import ImageSet
from ..data.loader import Loader
from ..utils.evaluation.predictions import Predictions
from ..utils.report.mistakes import SHOWN_MISTAKES, Mistake, worst_rows, wrong_outputs
from ..utils.tasks import Multiclass, Regression
from .gradcam import gradcam
from .network import Network


def find_mistakes(
    model: Network, images: ImageSet, loader: Loader, predictions: Predictions
) -> list[Mistake]:
    """A heat map shows the evidence for the predicted class, or for the most wrong tag."""
    found, task = [], predictions.task
    for row in worst_rows(predictions)[:SHOWN_MISTAKES]:
        name = predictions.ids[row]
        image = loader.images(np.array([images.ids.index(name)]))
        picture = image[0].permute(1, 2, 0).cpu().numpy()
        if isinstance(task, Regression):
            found.append(Mistake(name, picture))
            continue
        output = wrong_outputs(predictions, row)[:1]
        heat = gradcam(model, image, loader.runtime.send(output), isinstance(task, Multiclass))
        found.append(Mistake(name, picture, heat[0].cpu().numpy(), task.classes[output[0]]))
    return found
