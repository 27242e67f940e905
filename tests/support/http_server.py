"""Starts `lungserve gateway` or `demo`, and builds uploads for it."""

import io
import os
import re
import zipfile
from contextlib import contextmanager
from pathlib import Path

import httpx
import numpy as np
from PIL import ExifTags, Image
from prometheus_client.parser import text_string_to_metric_families

from support.commands import start_lungserve
from support.images import encode_image


@contextmanager
def start_http_server(command, *arguments, env=None):
    """Yield an HTTP client with the server's `address`, `process` and `sign_in_url`.

    If the server prints a sign-in address, the client is signed in.
    """
    with start_lungserve(command, "--port", 0, *arguments, env=env) as process:
        # The banner is one write, which readline() could split and buffer.
        banner = os.read(process.stdout.fileno(), 4096).decode()
        port = re.search(r"http://\S+:(\d+)", banner)
        assert port, process.stderr.read()
        address, query = f"http://127.0.0.1:{port[1]}", re.search(r"/\?token=\w+", banner)
        with httpx.Client(base_url=address, timeout=60, trust_env=False) as http:
            http.address, http.process = address, process
            http.sign_in_url = query and address + query[0]
            if query:
                assert http.get(http.sign_in_url).status_code == 303
            yield http


def post_file(http, data, name="chest.png", **fields):
    return http.post("/v1/predict", files={"file": (name, data)}, data=fields)


def parse_error(response):
    """Return the status and the kind of a response that has the API's error body."""
    body = response.json()
    assert set(body) == {"path", "label", "error", "series"}
    assert body["error"]["message"]
    return response.status_code, body["error"]["kind"]


def scrape_metrics(http):
    families = text_string_to_metric_families(http.get("/metrics").text)
    return [sample for family in families for sample in family.samples]


def sum_samples(samples, name, **labels):
    return sum(
        sample.value
        for sample in samples
        if sample.name == f"lungserve_{name}" and labels.items() <= sample.labels.items()
    )


def encode_zip(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def make_upload_variants(xray_image, radiograph_path):
    """Return files by name that a browser or a web framework might re-encode or reject."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return {
        "deep.png": encode_image(xray_image.astype(np.uint16) * 16, "PNG"),
        "turned.jpg": encode_image(np.rot90(xray_image), "JPEG", exif=exif, quality=95),
        "IM0001": Path(radiograph_path).read_bytes(),
    }
