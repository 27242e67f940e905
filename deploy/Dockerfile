# Two targets: `server` is NVIDIA's Triton with nginx, and `app` is the web UI, the API or Locust.
ARG TRITON_IMAGE=nvcr.io/nvidia/tritonserver:26.12-py3

FROM ghcr.io/astral-sh/uv:0.14.0 AS uv

FROM ${TRITON_IMAGE} AS server
# NVIDIA's PYTHONPATH holds another NumPy, which would take precedence over our environment's.
ENV PYTHONPATH=
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends curl nginx \
    && rm -rf /var/lib/apt/lists/*
# If the image has no Python 3.14, uv downloads one into /opt/lungserve-python.
ENV UV_PYTHON_INSTALL_DIR=/opt/lungserve-python UV_COMPILE_BYTECODE=1 UV_NO_CACHE=1
WORKDIR /src
RUN --mount=type=bind,from=uv,source=/uv,target=/usr/local/bin/uv \
    --mount=type=bind,source=pyproject.toml,target=pyproject.toml \
    --mount=type=bind,source=constraints.txt,target=constraints.txt \
    uv venv --no-project --python 3.14 /opt/lungserve \
    && uv pip install --python /opt/lungserve -c constraints.txt -r pyproject.toml --extra deploy
RUN --mount=type=bind,from=uv,source=/uv,target=/usr/local/bin/uv \
    --mount=type=bind,target=/src \
    uv pip install --python /opt/lungserve --no-deps . \
    && ln -s /opt/lungserve/bin/lungserve /usr/local/bin/lungserve
# A new volume takes its owner from the directory on which it is first mounted.
RUN install -d -o 1000 -g 1000 /var/lib/lungserve/store /var/lib/lungserve/state \
    /secrets/token /secrets/login /secrets/grafana /secrets/database /secrets/tls
USER 1000:1000
WORKDIR /tmp
ENV HOME=/tmp PYTHONUNBUFFERED=1
ENTRYPOINT ["lungserve"]

# highdicom needs pyjpegls, which has no wheel for Python 3.14. This image has a C++ compiler.
FROM python:3.14-trixie AS app-build
# Comma-separated.
ARG EXTRAS=demo
ENV UV_COMPILE_BYTECODE=1 UV_NO_CACHE=1
WORKDIR /src
RUN --mount=type=bind,from=uv,source=/uv,target=/usr/local/bin/uv \
    --mount=type=bind,source=pyproject.toml,target=pyproject.toml \
    --mount=type=bind,source=constraints.txt,target=constraints.txt \
    uv venv --no-project --python 3.14 /opt/lungserve \
    && uv pip install --python /opt/lungserve -c constraints.txt -r pyproject.toml --extra "$EXTRAS"
RUN --mount=type=bind,from=uv,source=/uv,target=/usr/local/bin/uv \
    --mount=type=bind,target=/src \
    uv pip install --python /opt/lungserve --no-deps .

FROM python:3.14-slim-trixie AS app
COPY --from=app-build /opt/lungserve /opt/lungserve
RUN useradd --uid 1000 --user-group --home-dir /tmp lungserve \
    && install -d -o 1000 -g 1000 /spool /secrets/token /secrets/login /secrets/database /secrets/tls
USER 1000:1000
WORKDIR /tmp
ENV HOME=/tmp PYTHONUNBUFFERED=1 PATH=/opt/lungserve/bin:$PATH
ENTRYPOINT ["lungserve"]
