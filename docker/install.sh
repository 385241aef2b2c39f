#!/bin/sh
# Builds a wheel from SOURCE and installs it into a new ENVIRONMENT. The image and CI both run this.
set -eu
source=$1 environment=$2

python3 -m venv "$environment"
"$environment/bin/pip" wheel -q --no-deps --wheel-dir "$environment/wheel" "$(realpath "$source")"
"$environment/bin/pip" install -q "$(echo "$environment"/wheel/*.whl)[serve]"
rm -r "$environment/wheel"
