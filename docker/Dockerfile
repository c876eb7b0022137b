# From the repository's root: docker build --file docker/Dockerfile --target cpu --tag tunegate .
FROM python:3.11-slim AS base
ENV PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT=/source/constraints.txt DO_NOT_TRACK=true PREFECT_SERVER_ANALYTICS_ENABLED=false
ENV TUNEGATE_HOME=/state/tunegate PREFECT_HOME=/state/prefect HF_HOME=/state/huggingface
# A new volume takes its owner from the folder that it is mounted on.
RUN useradd --uid 1000 --create-home tunegate && install --directory --owner tunegate /state /artifacts /project
COPY constraints.txt /source/

# PyPI's torch brings the CUDA libraries, and the host its driver. Triton compiles its kernels with gcc.
FROM base AS cuda
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -r /var/lib/apt/lists/*
RUN pip install torch
COPY . /source
RUN pip install '/source[diffusion,postgres,s3]'
USER 1000
WORKDIR /project
CMD ["tunegate", "doctor"]

FROM base AS cpu
RUN pip install --no-deps --index-url https://download.pytorch.org/whl/cpu torch
COPY . /source
RUN pip install '/source[diffusion,postgres,s3]'
USER 1000
WORKDIR /project
CMD ["tunegate", "doctor"]
