# The server, and the default image of its pods. docs/containers.md says how to run it.
ARG BASE=debian:13-slim

FROM rust:1.95-trixie AS build
WORKDIR /source
COPY Cargo.toml Cargo.lock ./
COPY benches benches
COPY fuzz fuzz
COPY src src
COPY tests/suite tests/suite
RUN cargo install --locked --features kubernetes --path . --bin mcp-sandbox --root /out

FROM $BASE
# The server needs bubblewrap, git, ssh and the certificates. The rest are the agent's.
RUN apt-get update \
    && apt-get install -y --no-install-recommends \
        bubblewrap ca-certificates curl git npm openssh-client procps python3-pip python3-venv tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 --home-dir /data --no-create-home mcp-sandbox \
    && install -d -o 1000 -g 1000 -m 700 /data
COPY --from=build /out/bin/mcp-sandbox /usr/local/bin/
COPY deploy/container.toml /etc/mcp-sandbox/config.toml
USER 1000:1000
EXPOSE 8750
HEALTHCHECK CMD ["curl", "-fsS", "http://127.0.0.1:8750/health"]
ENTRYPOINT ["tini", "--", "mcp-sandbox"]
CMD ["serve"]
