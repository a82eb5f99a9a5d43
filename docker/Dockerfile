# From the repository's root: docker build --file docker/Dockerfile --tag evenrank .
FROM python:3.11-slim-bookworm AS base

# Kernels built for one processor model would be compiled again on any other.
ENV PATH=/opt/evenrank/bin:$PATH \
    NUMBA_CACHE_DIR=/var/cache/evenrank-kernels \
    NUMBA_CPU_NAME=generic \
    PYTHONUNBUFFERED=1


FROM base AS build

# LightGBM needs OpenMP. Debian drops old versions from its archive, so a pin would break builds.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libgomp1 \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /source
COPY . .
# Serving and indexing read files with Arrow, and need no library for training or engines.
RUN python -m venv /opt/evenrank \
    && /opt/evenrank/bin/pip install --no-cache-dir --constraint constraints.txt '.[aws]' \
    && /opt/evenrank/bin/python docker/precompile.py \
    && /opt/evenrank/bin/pip uninstall --yes \
        docker duckdb lightgbm pandas py-rattler scipy setuptools pip \
    && rm -rf /opt/evenrank/lib/python*/site-packages/*/tests \
        /opt/evenrank/lib/python*/site-packages/*/*/tests


FROM base

RUN useradd --uid 10001 --user-group --create-home --home-dir /var/lib/evenrank evenrank
COPY --from=build /opt/evenrank /opt/evenrank
# numba reads a cache only where it can also write.
COPY --from=build --chown=10001:10001 /var/cache/evenrank-kernels /var/cache/evenrank-kernels

USER 10001:10001
WORKDIR /etc/evenrank
EXPOSE 9280
HEALTHCHECK --interval=10s --timeout=5s --start-period=30s \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 9281); c.request('GET', '/health'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["evenrank"]
CMD ["serve"]
