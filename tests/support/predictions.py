"""Inputs and accessors for tests of predictions."""


def make_crops(image, count):
    """Return `count` slightly different crops, each of which gets other probabilities."""
    height, width = image.shape
    return [image[step : height - 2 * step, 2 * step : width - step] for step in range(count)]


def get_scores(prediction):
    return list(prediction.probabilities.values())
