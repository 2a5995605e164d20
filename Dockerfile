FROM docker.io/library/rust:1.95-trixie AS build
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/src/target \
    cargo build --release --locked -p evenkeel-operator -p evenkeel-broker \
    && install -D --strip -t /image/usr/local/bin target/release/evenkeel-operator target/release/evenkeel-broker \
    && for library in $(ldd /image/usr/local/bin/* | grep -o '[[:space:]]/[^ ]*'); do \
         install -D "$library" "/image$library"; \
       done \
    && install -D -m 644 -t /image/etc/ssl/certs /etc/ssl/certs/ca-certificates.crt

# The two programs, the libraries that they link, and the public CAs for attached clusters. No shell.
FROM scratch
COPY --from=build /image /
USER 65532:65532
ENV PATH=/usr/local/bin
ENTRYPOINT ["/usr/local/bin/evenkeel-operator"]
