"""Screen a directory of images and CT series: python examples/directory.py HOST:PORT DIRECTORY"""

import sys

from lungserve import Client, Failure, find_inputs

url, directory = sys.argv[1:]
with Client(url) as client:
    for result in client.predict_many(find_inputs([directory]).inputs, operating_point="screening"):
        if isinstance(result, Failure):
            print(result.path, result.error.kind)
        else:
            print(result.path, result.modality, result.label)
