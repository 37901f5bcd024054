# From the repository's root: docker build --file deploy/Dockerfile --tag kvdock:0.1.0 .

# One Debian release for both, so that the programs find the glibc that they were linked with.
ARG BUILD_IMAGE=rust:1.94-bookworm
ARG RUN_IMAGE=debian:bookworm-slim

FROM ${BUILD_IMAGE} AS build
WORKDIR /src
COPY . .
RUN cargo build --locked --release --package kvdock-dpu --package kvdock-cli \
    && mkdir /data

FROM ${RUN_IMAGE}
# The release workflow adds the source, the revision and the version.
LABEL org.opencontainers.image.title="kvdock" \
      org.opencontainers.image.description="A node of kvdock, a shared KV-cache tier for LLM inference" \
      org.opencontainers.image.licenses="Apache-2.0"
# The cold tier checks a bucket's certificate against these.
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /src/target/release/kvdockd /src/target/release/kvdock /usr/local/bin/
COPY --from=build --chown=10001:10001 /data /var/lib/kvdock
COPY LICENSE /usr/share/doc/kvdock/
# The default data directory is then /var/lib/kvdock, whatever the arguments.
ENV XDG_STATE_HOME=/var/lib
# Kubernetes can tell that a user is not root only by number.
USER 10001:10001
VOLUME /var/lib/kvdock
EXPOSE 7460 7461
ENTRYPOINT ["kvdockd"]
