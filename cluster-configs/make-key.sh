#!/usr/bin/env bash
# Make the key that a cluster's scheduler, workers and clients share. It is valid for a year.
set -euo pipefail
cd "$(dirname "$0")"

install -d -m 700 tls
openssl req -x509 -newkey rsa:3072 -nodes -days 365 -subj /CN=daskgmm \
    -keyout tls/key.pem -out tls/cert.pem
# The folder keeps other users out. A container gets the files alone, and runs as another user.
chmod 644 tls/key.pem tls/cert.pem
