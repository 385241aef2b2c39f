FROM python:3.11.9-slim-bookworm AS build
COPY pyproject.toml README.md /source/
COPY manifold_milvus /source/manifold_milvus
COPY docker/install.sh /
RUN sh /install.sh /source /opt/manifold-milvus

FROM python:3.11.9-slim-bookworm
COPY --from=build /opt/manifold-milvus /opt/manifold-milvus
RUN useradd --create-home --uid 1000 manifold && install -d -o manifold /data
USER 1000
WORKDIR /data
ENV PATH=/opt/manifold-milvus/bin:$PATH
# Kernels are compiled now, for any processor of this architecture, so that no container waits.
ENV NUMBA_CPU_NAME=generic NUMBA_CACHE_DIR=/home/manifold/.cache/numba
RUN python -c "import manifold_milvus; manifold_milvus.warm_up()"
ENTRYPOINT ["manifold-milvus"]
