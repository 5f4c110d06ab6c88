# See docs/guide/containers.md. CUDA's libraries come from pip and the driver from the host, so one base serves all.
FROM debian:12-slim

RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates python3-venv tini \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/warmslot \
    && useradd --uid 1000 --home-dir /data --no-create-home warmslot \
    && install -d -m 1777 /data
ENV PATH=/opt/warmslot/bin:$PATH

# Extras of pyproject.toml, separated by commas: vision, cuda, cuda12 or cluster.
ARG EXTRAS=""
COPY . /src
RUN cd /src \
    && case "$EXTRAS" in \
        *cuda12*) cut -d= -f1 constraints-cuda12.txt | grep -vwFf - constraints.txt | cat - constraints-cuda12.txt ;; \
        *) cat constraints.txt ;; \
    esac > pins.txt \
    && pip install --no-cache-dir -c pins.txt ".${EXTRAS:+[$EXTRAS]}" \
    && rm -rf /src

# HOME and USER are set for a --user that /etc/passwd does not list. The caches are in $HOME/.cache.
ENV HOME=/data \
    USER=warmslot \
    LLAMA_ARG_HOST=0.0.0.0 \
    LLAMA_ARG_KV_DISK_DIR=/data/kv \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000:1000
WORKDIR /data
VOLUME /data
EXPOSE 8080

# The first start may download a model for a long time. The check goes past any proxy that the variables name.
HEALTHCHECK --start-period=30m --timeout=10s CMD ["python", "-I", "-c", "import os, urllib.request as r; \
    port, prefix = os.getenv('LLAMA_ARG_PORT') or 8080, os.getenv('LLAMA_ARG_API_PREFIX', '').rstrip('/'); \
    r.build_opener(r.ProxyHandler({})).open(f'http://127.0.0.1:{port}{prefix}/health')"]

# As PID 1, warmslot would miss a SIGTERM that came before it had set its handlers.
ENTRYPOINT ["tini", "-s", "--", "warmslot"]
