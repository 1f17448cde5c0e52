# docker build -t modeltool .                  for the CPU
# docker build -t modeltool --target cuda .    for NVIDIA GPUs; run it with --gpus all
# docker build -t modeltool --build-arg EXTRAS=ultralytics,openvino .

FROM python:3.11-slim AS base
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PATH=/opt/venv/bin:$PATH
RUN python -m venv /opt/venv && useradd --create-home --uid 1000 modeltool
WORKDIR /src

FROM base AS torch
# The default build of torch brings the CUDA libraries, which ONNX Runtime shares. For a much smaller CPU image,
# set TORCH_INDEX to PyTorch's index of CPU builds.
ARG TORCH_INDEX=
RUN pip install ${TORCH_INDEX:+"--index-url=$TORCH_INDEX"} torch==2.14.1 torchvision==0.29.1
# The dependencies come before the source, so that a change to the source reuses their layer.
COPY pyproject.toml ./
COPY scripts/requirements.py ./scripts/
# Further extras of pyproject.toml. OpenCV, which Ultralytics brings too, needs two system libraries.
ARG EXTRAS=
RUN if python scripts/requirements.py "$EXTRAS" | grep -qE '^(opencv|ultralytics)'; then \
        apt-get update && apt-get install -y --no-install-recommends libgl1 libglib2.0-0 && rm -rf /var/lib/apt/lists/*; \
    fi

FROM torch AS cuda
ARG EXTRAS=
RUN python scripts/requirements.py cuda "$EXTRAS" > requirements.txt && pip install -r requirements.txt
COPY README.md LICENSE ./
COPY modeltool ./modeltool
RUN pip install --no-deps .
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000
WORKDIR /home/modeltool/project
ENTRYPOINT ["modeltool"]
CMD ["--help"]

FROM torch AS cpu
ARG EXTRAS=
RUN python scripts/requirements.py cpu "$EXTRAS" > requirements.txt && pip install -r requirements.txt
COPY README.md LICENSE ./
COPY modeltool ./modeltool
RUN pip install --no-deps .
USER 1000
WORKDIR /home/modeltool/project
ENTRYPOINT ["modeltool"]
CMD ["--help"]
