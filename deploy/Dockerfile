# probe-server, from the repository's root:
#   docker build -f deploy/Dockerfile --target cpu -t npu-probe .
#   docker build -f deploy/Dockerfile --target cuda -t npu-probe:cuda .
ARG BASE=docker.io/library/python:3.11-slim-bookworm

# The compiler stays out of the images. Without build.py, a failed build of native/ would pass.
FROM ${BASE} AS wheel
RUN apt-get update && apt-get install --yes --no-install-recommends g++
COPY . /src
RUN python3 /src/native/build.py && python3 -m pip wheel --no-deps --wheel-dir /wheel /src

FROM ${BASE} AS base
ENV PATH=/opt/probe/bin:$PATH PIP_NO_CACHE_DIR=1
RUN python3 -m venv /opt/probe \
    && useradd --uid 10001 --user-group --no-create-home probe \
    && install -d -o probe -g probe -m 750 /results
WORKDIR /results
# The agents, gRPC health, and Prometheus.
EXPOSE 59208 59209 59210
HEALTHCHECK --start-period=2m CMD ["python3", "-c", "import grpc; from google.protobuf.wrappers_pb2 import Int32Value as V; c = grpc.insecure_channel('127.0.0.1:59209', [('grpc.enable_http_proxy', 0)]); raise SystemExit(V.FromString(c.unary_unary('/grpc.health.v1.Health/Check')(b'', timeout=10)).value != 1)"]
ENTRYPOINT ["probe-server", "-o", "/results", "--health-port", "59209", "--metrics-port", "59210"]

# PyPI's torch brings CUDA's libraries, and the NVIDIA container runtime brings the driver.
FROM base AS cuda
RUN pip install torch==2.13.0
COPY --from=wheel /wheel /wheel
RUN pip install "$(echo /wheel/*.whl)[server]"
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001
CMD ["--tls-path", "/tls", "--device", "cuda"]

FROM base AS cpu
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --index-url "$TORCH_INDEX" torch==2.13.0
COPY --from=wheel /wheel /wheel
RUN pip install "$(echo /wheel/*.whl)[server]"
USER 10001:10001
CMD ["--tls-path", "/tls"]
