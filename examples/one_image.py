"""Classify one file: python examples/one_image.py HOST:PORT FILE"""

import sys

from lungserve import Client, InputError

url, path = sys.argv[1:]
with Client(url) as client:
    try:
        prediction = client.predict(path)
    except InputError as error:
        sys.exit(f"No prediction: {error}")
print(prediction.modality, prediction.label, prediction.probabilities)
for warning in prediction.warnings:
    print(warning)
