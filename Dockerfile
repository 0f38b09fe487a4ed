# docker build --target controller -t remuda-controller:0.1.0 .
# docker build --target node -t remuda-node:0.1.0 .

FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/source/target \
    cargo build --locked --profile dist --package remuda && cp target/dist/remuda /remuda

FROM debian:bookworm-slim AS controller
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --create-home remuda \
    && install --directory --owner remuda --group remuda /var/lib/remuda
COPY --from=build /remuda /usr/local/bin/remuda
USER 10001:10001
ENV REMUDA_STATE_DIR=/var/lib/remuda REMUDA_LISTEN=0.0.0.0:7420
EXPOSE 7420
ENTRYPOINT ["/usr/bin/tini", "--", "/usr/local/bin/remuda"]
CMD ["controller"]

FROM node:22-bookworm-slim AS node
# The versions that the dialects are tested against. Pass a shorter list for a smaller image.
ARG CLIS="@anthropic-ai/claude-code@2.1.358 @openai/codex@0.177.3 opencode-ai@1.19.5 \
    @google/gemini-cli@0.72.0 @earendil-works/pi-coding-agent@1.10.0 @github/copilot@1.0.102"
RUN apt-get update \
    && apt-get install --yes --no-install-recommends \
        ca-certificates curl git git-lfs jq openssh-client procps ripgrep tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --create-home remuda \
    && install --directory --owner remuda --group remuda /var/lib/remuda
RUN npm install --global --no-audit --no-fund $CLIS && npm cache clean --force
COPY --from=build /remuda /usr/local/bin/remuda
USER 10001:10001
ENV REMUDA_STATE_DIR=/var/lib/remuda LANG=C.UTF-8
WORKDIR /home/remuda
ENTRYPOINT ["/usr/bin/tini", "--", "/usr/local/bin/remuda"]
CMD ["node"]
