# The image of a cluster's wardens, doors and seats. From the checkout, on a host with the nodes' kind of processor:
#
#     sudo stockade setup --pack deploy/tools.pack
#     docker build --file deploy/Dockerfile --tag REGISTRY/stockade:0.2.0 .
FROM debian:13-slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates python3-venv \
    && rm -r /var/lib/apt/lists/* \
    && groupadd --gid 61700 stockade \
    && useradd --uid 61700 --gid stockade --home-dir / --no-create-home stockade
COPY pyproject.toml requirements.txt README.md LICENSE /opt/stockade/source/
COPY src /opt/stockade/source/src
RUN python3 -m venv /opt/stockade \
    && /opt/stockade/bin/pip install --no-cache-dir --constraint /opt/stockade/source/requirements.txt /opt/stockade/source
COPY deploy/tools.pack /opt/stockade/tools.pack
ENV PATH=/opt/stockade/bin:/usr/sbin:/usr/bin
