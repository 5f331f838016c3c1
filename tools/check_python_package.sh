#!/usr/bin/env bash
# Installs the committed Python package in each way, in the new folder $1, and uses it from there.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
mkdir "$1"
cd "$1"
# pip builds in a new folder each time. With paths relative to it, the compiler's cache serves them all.
export TMPDIR=$PWD CCACHE_BASEDIR=$PWD SKBUILD_BUILD_DIR=build

site_packages='import sysconfig; print(sysconfig.get_path("platlib"))'

check() {
  python -m venv --clear --without-pip venv
  # --system-site-packages would miss PyTorch where this Python is itself in a venv.
  python -c "$site_packages" >"$(venv/bin/python -c "$site_packages")/outer.pth"
  venv/bin/python -m pip install --quiet --no-build-isolation --no-deps --no-cache-dir "$1"
  venv/bin/python -I "$root/tests/package/installed.py"
  echo "The package works from $1"
}

check "git+file://$root"
git clone --quiet "$root" checkout
python -m build --quiet --no-isolation --outdir dist checkout # It builds the wheel from the sdist.
check dist/hearth_torch-*.whl
check dist/hearth_torch-*.tar.gz
